"""SGLang 1.0.1: on CUDA, a softmax TopK ignores correction_bias. ERNIE 4.5 builds its router so.

fused_topk passes None for correction_bias. The torch router applies the bias.
"""

import torch
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import MoeRunnerBackend, initialize_moe_config
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))
get_parallel().override_permanently(tp_group=None)
initialize_moe_config()
torch.set_default_device("cuda")
torch.manual_seed(0)

bias = torch.tensor([0.0, 0, 0, 0, 0, 0, 10, 10])  # no score can make up for it
topk = TopK(top_k=2, layer_id=0, renormalize=True, correction_bias=bias)
topk.bind_runner_backend(MoeRunnerBackend.TRITON)
x, logits = torch.zeros(1, 256).bfloat16(), -torch.arange(8.0)[None]
print("forward_native chooses", sorted(topk.forward_native(x, logits).topk_ids[0].tolist()))
print("forward_cuda chooses", sorted(topk.forward_cuda(x, logits).topk_ids[0].tolist()))
