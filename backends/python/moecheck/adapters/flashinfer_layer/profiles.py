"""The steps of a back end that are legal only once declared. All else is left open."""

from typing import Any

from moecheck._declaration import Params
from moecheck.adapters.flashinfer_layer.backends import Backend


def of_backend(backend: Backend) -> dict[str, Any]:
    if backend.weight_only:
        return {"x_quant": "none", "act_quant": "none"}
    if backend.quant.weight.name == "DeepSeekFp8" and backend.family in ("TrtllmFp8Block", "PrimsTs"):
        return {"gemm1_quant": "fp8_block"}
    return {}


def of_tile(backend: Backend, tile: Any, params: Params) -> dict[str, Any]:
    """A block of Colonels takes some rows of W13 through both GEMMs, and adds its part to `out` in bf16."""
    if not backend.family.startswith("Colonels"):
        return {}
    from flashinfer.fused_moe.backends.colonels.tactics import ColonelsTactic

    tactic = ColonelsTactic(*tile)
    block_rows = tactic.block_n * (1 if tactic.variant == "bf16_gemv" else tactic.warp_n)
    rows = params["intermediate"] * (2 if params["gated"] else 1)
    # A block_n of 0 keeps h in global memory, and does not split.
    splits = -(-rows // block_rows) if block_rows else 1
    return {"gemm2": {"splits": splits, "narrow_splits": True}} if splits > 1 else {}
