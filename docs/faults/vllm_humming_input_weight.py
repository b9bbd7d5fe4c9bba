"""vLLM 0.36.0: `auto` picks Humming for a layer that weights its input, like Llama 4's, and the call fails.

The Humming experts assert `not apply_router_weight_on_input` in apply(), and the oracle does not ask.
"""

import traceback

from vllm_common import INT4, checkpoint, int4_matrix, layer

tensors = checkpoint(int4_matrix)
for backend in ("marlin", "auto"):
    run = layer(backend, INT4, tensors, top_k=1, apply_router_weight_on_input=True)
    try:
        run()
        print(backend, "runs")
    except AssertionError as error:
        print(backend, "fails at:", traceback.extract_tb(error.__traceback__)[-1].line)
