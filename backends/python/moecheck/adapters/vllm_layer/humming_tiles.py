"""The rows of Humming's tuning tables, in vLLM's Humming experts."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.platforms import current_platform

from moecheck.adapters.vllm_layer import process

_MOST_SPLITS = 10  # kMaxSlices in its scheduler
_GEMMS = {"gemm1": "w13", "gemm2": "w2"}


def _row(table: Any, routes: int) -> dict[str, Any]:
    return next(dict(tiles) for least, most, tiles in table if least < max(routes, 1) <= most)


def compile_only_rows_in_use(experts: Any, note: Callable[[str], None]) -> None:
    """Left to itself, Humming compiles its whole table, some 65 kernels, at a shape's first call."""
    forward = experts.humming_forward

    def forward_with_row(matrix: str, *args: Any, **kwargs: Any) -> Any:
        row = _row(getattr(experts, f"{matrix}_tuning_config"), kwargs["valid_shape_m"])
        note(f"{matrix}={'x'.join(map(str, row['block_shape']))}")
        return forward(matrix, *args, **kwargs | {"tuning_config": json.dumps([[0, 1 << 30, row]])})

    experts.humming_forward = forward_with_row


@dataclass(frozen=True)
class Gemm:
    table: Any
    depth: int
    group_size: int


def gemms_of(experts: Any) -> dict[str, Gemm]:
    """Returns Humming's GEMMs by their names in a profile, and none for another library's experts."""
    configs = getattr(experts, "humming_configs", None)
    if configs is None:
        return {}
    return {
        gemm: Gemm(
            getattr(experts, f"{matrix}_tuning_config"),
            configs[matrix].shape_k,
            max(configs[matrix].weight_scale_group_size, configs[matrix].input_scale_group_size, 1),
        )
        for gemm, matrix in _GEMMS.items()
    }


def stream_k(gemm: Gemm, routes: int) -> dict[str, Any]:
    """Stream-K may cut a sum after any tile, and adds the parts in the layer's dtype."""
    row = _row(gemm.table, routes)
    tiles = gemm.depth // row["block_shape"][2]
    if not row.get("use_stream_k", True) or tiles == 1:
        return {}
    return {
        "splits": min(tiles, _MOST_SPLITS),
        "narrow_splits": True,
        "split_order": "descending",
        "stream_k": _schedule(row, tiles, gemm.group_size),
    }


def _schedule(row: dict[str, Any], tiles: int, group_size: int) -> str:
    """The rules on Hopper of Humming 0.1.20, which vLLM pins. ../humming.py has a later release's."""
    processors = row.get("num_sms") or current_platform.num_compute_units(process.device().index or 0)
    blocks = processors * row.get("num_ctas_per_sm", 1)
    m, n, k = row["block_shape"]
    fields = {
        "m": m,
        "n": n,
        "k": k,
        "blocks": blocks,
        "raster": row.get("raster_group_m") or 1,
        "short_wave": blocks // 10,
        "least": math.ceil((tiles - 1) / (_MOST_SPLITS - 1)),
        "multiple": math.lcm(max(group_size // k, 1), row.get("num_stages", 2)),
    }
    return "/".join(f"{name}={value}" for name, value in fields.items())
