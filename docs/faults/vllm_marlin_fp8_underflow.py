"""vLLM 0.36.0: in bfloat16, Marlin's FP8 and NVFP4 experts lose activations below about 2^-30.

Marlin widens an FP8 weight to 2^-120 times its value, and puts the 2^120 in the scale. Where a row has one
scale, that comes after the sum, which has by then underflowed in float32. So does NVFP4's global scale.
"""

from vllm_common import FP8_CHANNEL, NVFP4_A16, checkpoint, difference, fp8_matrix, layer, nvfp4_a16_matrix

fp8 = checkpoint(lambda name, rows, cols: fp8_matrix(rows, cols, "weight_scale", (rows, 1)))
for backend, name, config, tensors in (
    ("humming", "FP8", FP8_CHANNEL, fp8),
    ("marlin", "FP8", FP8_CHANNEL, fp8),
    ("marlin", "NVFP4", NVFP4_A16, checkpoint(nvfp4_a16_matrix)),
):
    run = layer(backend, config, tensors)
    # For a small x, h and the output go with its square.
    expected = run(scale=2.0**-10).double() * 2.0**20
    for bits in (14, 17, 20):
        out = run(scale=2.0**-bits).double() * 4.0**bits
        print(f"{backend} in {name}, h near 2^-{2 * bits}: off by {difference(out, expected)}")
