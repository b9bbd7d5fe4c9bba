"""SwiGLU as an epilogue of matmul_ogs, whose own always adds 1 to up."""

import triton
import triton.language as tl


def _swiglu(sums: tl.tensor, alpha: tl.tensor, beta: tl.tensor, limit: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    if limit is not None:
        gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    return gate / (1 + tl.exp(-alpha * gate)) * (up + beta)


swiglu = triton.jit(_swiglu)
