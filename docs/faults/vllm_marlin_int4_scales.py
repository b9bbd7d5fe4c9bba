"""vLLM 0.36.0: Marlin's INT4 experts are wrong when a rank's intermediate size equals the group size.

_process_weights_marlin permutes the scales of W13 with size_k=intermediate_size_per_partition. It should be
the hidden size. At one group's width, marlin_permute_scales then takes the order for per-channel scales.
"""

from vllm_common import INT4, checkpoint, difference, int4_matrix, layer

for intermediate in (256, 128):
    tensors = checkpoint(int4_matrix, intermediate=intermediate)
    marlin, triton = (
        layer(name, INT4, tensors, intermediate=intermediate)() for name in ("marlin", "triton")
    )
    print(f"intermediate={intermediate}: Marlin differs from Triton by {difference(marlin, triton)}")
