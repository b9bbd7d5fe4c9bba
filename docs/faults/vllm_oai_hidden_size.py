"""vLLM 0.36.0: on Hopper, the OpenAI Triton experts are wrong if the hidden size is an odd multiple of 32.

matmul_ogs keeps MXFP4 weights swizzled in tiles of 64 along K, and masks the tail of K as if they were not.
mxfp4_round_up_hidden_size_and_intermediate_size pads the intermediate size to 64, but not the hidden size.
"""

from vllm_common import MXFP4, checkpoint, difference, layer, mxfp4_matrix

for hidden in (256, 320, 288, 352):
    tensors = checkpoint(mxfp4_matrix, hidden)
    triton, marlin = (layer(name, MXFP4, tensors, hidden)() for name in ("triton_unfused", "marlin"))
    print(f"hidden={hidden}: Triton differs from Marlin by {difference(triton, marlin)}")
