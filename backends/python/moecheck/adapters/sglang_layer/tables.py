"""The tuning tables that SGLang ships for its Triton runner: their rows, and the batches that use each."""

import functools
import importlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from moecheck._declaration import TunedRow

Tiles = Mapping[str, Any]
Table = Mapping[int, Tiles]
# Experts, the last axis of W2, SGLang's name of the scheme, the scales' block, and scales for each row.
Kind = tuple[int, int, str | None, tuple[int, ...], bool]

_NAME = re.compile(
    r"E=(?P<experts>\d+),N=(?P<width>\d+),device_name=(?P<device>[^,]+?)(,dtype=(?P<dtype>\w+?))?"
    r"(,block_shape=\[(?P<block>[\d, ]+)\])?(?P<channel>,per_channel_quant=True)?(_down)?\.json"
)
# By dtype, block and scales for each row. moecheck has no scheme for the other tables.
_SCHEMES = {
    (None, None, False): "bf16",
    ("fp8_w8a8", None, False): "fp8_tensor scales=static",
    ("fp8_w8a8", None, True): "fp8_channel",
    ("fp8_w8a8", "128, 128", False): "fp8_block",
    ("int8_w8a8", None, True): "int8",
    ("int8_w8a16", None, False): "int8_group_a16 group_size=32",
    ("int4_w4a16", None, False): "int4_a16 group_size=32",
}
# A table's name gives neither. This is several times the deepest tile.
_HIDDEN = 1024
_MOST_SLOTS = 8
_SAMPLED_TOKENS = 16
_DOWN = "_down.json"


def tuned_rows(tactic: str) -> list[TunedRow]:
    from sglang.srt.utils import get_device_name

    tables = {name: _read(path) for name, path in _files().items()}
    return rows_of(tables, get_device_name().replace(" ", "_"), tactic)


def rows_of(tables: Mapping[str, Table], device: str, tactic: str) -> list[TunedRow]:
    """A table for the second GEMM, NAME_down.json, only runs with NAME.json, and counts as a part of it."""
    rows = []
    for name, table in tables.items():
        layer = _layer_of(name, device)
        if layer is None or (name.endswith(_DOWN) and name.removesuffix(_DOWN) + ".json" in tables):
            continue
        down = tables.get(name.removesuffix(".json") + _DOWN, {})
        down_ends = {end for ends in token_ranges(list(down)).values() for end in ends}
        for key, (low, high) in token_ranges(list(table)).items():
            is_last = key == max(table)
            batches = {low, high} | {end for end in down_ends if low <= end and (end <= high or is_last)}
            rows.append(
                TunedRow(name, str(key), tactic, [_case(layer, tokens) for tokens in sorted(batches)])
            )
    return rows


def _layer_of(name: str, device: str) -> str | None:
    """The start of a case line. None for a table of another device, or of a scheme that no case can state."""
    parts = _NAME.fullmatch(name)
    if parts is None or parts["device"] != device:
        return None
    scheme = _SCHEMES.get((parts["dtype"], parts["block"], bool(parts["channel"])))
    if scheme is None:
        return None
    experts = int(parts["experts"])
    intermediate = int(parts["width"]) * (2 if scheme.startswith("int4") else 1)
    top_k = max(1, min(_MOST_SLOTS, experts // 4))
    return f"{scheme} experts={experts} top_k={top_k} hidden={_HIDDEN} intermediate={intermediate}"


def _case(layer: str, tokens: int) -> str:
    return f"{layer} tokens={tokens}" + (f" sample={_SAMPLED_TOKENS}" if tokens > 4 * _SAMPLED_TOKENS else "")


def nearest(keys: Iterable[int], tokens: int) -> int:
    """SGLang's rule. A tie goes to the key that comes first in the file."""
    return min(keys, key=lambda key: abs(key - tokens))


def token_ranges(keys: Sequence[int]) -> dict[int, tuple[int, int]]:
    """The smallest and the largest batch of each row. The last row has no end, so twice its key stands in."""
    ordered = sorted(keys)
    ranges, low = {}, 1
    for key, following in itertools.zip_longest(ordered, ordered[1:]):
        middle = 2 * key if following is None else (key + following) // 2
        high = middle if nearest(keys, middle) == key else middle - 1
        if low <= high:
            ranges[key] = (low, high)
            low = high + 1
    return ranges


def row_in_use(kind: Kind, tokens: int, up: Tiles, down: Tiles | None) -> str | None:
    """`TABLE[ROW]`, if the tiles that SGLang chose for the two GEMMs are those of its tables."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import get_config_file_name

    experts, width, dtype, block, per_channel = kind
    rows = []
    for is_down, used in ((False, up), (True, down)):
        name = get_config_file_name(experts, width, dtype, list(block), per_channel, down_moe=is_down)
        if name in _files():
            table = _read(_files()[name])
            key = nearest(table, tokens)
            # Both GEMMs share one sort of the routes, so SGLang gives the second the height of the first.
            height = {"BLOCK_SIZE_M": up["BLOCK_SIZE_M"]} if is_down else {}
            if used != {**table[key], **height}:
                return None
            rows.append(f"{name}[{key}]")
    return rows[0] if rows else None


def reachable_files(folder: Path, triton_version: str) -> dict[str, Path]:
    """Of the tables with one name, SGLang reads that of the installed Triton, or else that of the newest."""

    def preference(version_folder: Path) -> tuple[bool, list[int]]:
        numbers = version_folder.name.split("_")[1:]
        return ".".join(numbers) == triton_version, [int(number) for number in numbers]

    versions = sorted(folder.glob("triton_*"), key=preference)
    return dict(sorted({path.name: path for v in versions for path in v.glob("*.json")}.items()))


@functools.cache
def _files() -> dict[str, Path]:
    from sglang.srt.layers.moe.moe_runner import triton_utils

    folder = os.environ.get("SGLANG_MOE_CONFIG_DIR") or Path(triton_utils.__file__).parent
    return reachable_files(Path(folder, "configs"), importlib.import_module("triton").__version__)


@functools.cache
def _read(path: Path) -> Table:
    return {int(key): tiles for key, tiles in json.loads(path.read_text()).items()}
