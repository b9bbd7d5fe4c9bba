"""The tuning tables that vLLM ships for its Triton kernel."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe import fused_moe

from moecheck._declaration import TunedRow

_NAME = re.compile(
    r"E=(\d+),N=(\d+),device_name=[^,]+(?:,dtype=(\w+))?(?:,block_shape=\[(\d+),(\d+)\])?\.json"
)
# By a table's dtype and block shape.
_SCHEMES = {
    (None, None): "bf16",
    ("fp8_w8a8", None): "fp8_tensor scales=static",
    ("fp8_w8a8", (128, 128)): "fp8_block",
    ("int4_w4a16", None): "int4_a16 group_size=32",
}
# A table names neither. This is deep enough to fill the longest pipeline of tiles.
_HIDDEN = 2048
_MOST_ROUTES = 8


def tuned_rows(tactic: str) -> list[TunedRow]:
    """Lists the rows of the tables that vLLM would read on this device, and whose scheme moecheck has."""
    folders = [Path(fused_moe.__file__).with_name("configs"), envs.VLLM_TUNED_CONFIG_FOLDER]
    names = {file.name for folder in folders if folder for file in Path(folder).glob("*.json")}
    return [row for name in sorted(names) for row in _rows(name, tactic)]


def _rows(name: str, tactic: str) -> Iterator[TunedRow]:
    match = _NAME.fullmatch(name)
    if match is None:
        return
    experts, width, dtype = int(match[1]), int(match[2]), match[3]
    block = (int(match[4]), int(match[5])) if match[4] else None
    scheme = _SCHEMES.get((dtype, block))
    if scheme is None or name != fused_moe.get_config_file_name(experts, width, dtype, block and list(block)):
        return
    if scheme.startswith("fp8") and fused_moe.current_platform.is_fp8_fnuz():
        scheme += " fnuz=true"
    top_k = min(max(experts // 4, 1), _MOST_ROUTES)
    layer = f"{scheme} experts={experts} top_k={top_k} hidden={_HIDDEN} intermediate={width} sample=32"
    keys = list(fused_moe.get_moe_configs(experts, width, dtype, *(block or (0, 0))))
    for key, ends in token_ranges(keys).items():
        cases = [f"{layer} tokens={tokens}" for tokens in dict.fromkeys(ends)]
        yield TunedRow(table=name, row=str(key), tactic=tactic, cases=cases)


def token_ranges(keys: list[int]) -> dict[int, tuple[int, int]]:
    """The nearest key wins, and of two the first in the file. The last row has no end: twice its key."""
    ascending = sorted(keys)
    ranges, least = {}, 1
    for key, above in zip(ascending, [*ascending[1:], None], strict=True):
        most = 2 * key if above is None else (key + above - (keys.index(above) < keys.index(key))) // 2
        ranges[key], least = (least, most), most + 1
    return ranges


def row_of(tiles: dict[str, Any], w2_shape: Any, dtype: str | None, block_shape: list[int] | None) -> str:
    """Names the tiles that vLLM looked up: `TABLE[ROW]`, or their sizes if they come from no table."""
    experts, width = fused_moe._moe_config_shape(w2_shape, dtype)
    table = fused_moe.get_moe_configs(experts, width, dtype, *(block_shape or (0, 0))) or {}
    for key, row in table.items():
        if row is tiles:
            return f"{_file_name(experts, width, dtype, tuple(block_shape or ()))}[{key}]"
    return "x".join(str(tiles[size]) for axis in "MNK" if (size := f"BLOCK_SIZE_{axis}") in tiles)


@functools.cache
def _file_name(experts: int, width: int, dtype: str | None, block: tuple[int, ...]) -> str:
    return str(fused_moe.get_config_file_name(experts, width, dtype, list(block)))
