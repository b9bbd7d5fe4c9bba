"""Sees which experts class a call really runs, and with which tiles."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe, triton_moe
from vllm.model_executor.layers.fused_moe.experts.fallback import FallbackExperts

from moecheck._reports import ran
from moecheck.adapters.vllm_layer import humming_tiles, tables

_TABLE_READERS = (triton_moe, fused_batched_moe)


class Witness:
    def __init__(self, experts: Any, method: Any, *, is_named: bool) -> None:
        """`is_named`: the tactic asks for one back end, so its fallback does not count as that."""
        self._is_named = is_named
        self._tiles: list[str] = []
        self._fell_back = False
        self._fallback = None
        # A vendor's method may run the layer without an experts class.
        self._first = method if experts is None else experts
        if isinstance(experts, FallbackExperts):
            self._first, self._fallback = experts.experts, experts.fallback_experts
            self._watch_fallback(experts.fallback_experts)
        if hasattr(experts, "humming_forward"):
            humming_tiles.compile_only_rows_in_use(experts, self._tiles.append)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        self._tiles.clear()
        self._fell_back = False
        look_up = triton_moe.try_get_optimal_moe_config

        def look_up_and_note(w1: Any, w2: Any, top_k: int, dtype: Any, tokens: int, block_shape: Any) -> Any:
            tiles = look_up(w1, w2, top_k, dtype, tokens, block_shape)
            self._tiles.append(tables.row_of(tiles, w2, dtype, block_shape))
            return tiles

        _look_up_with(look_up_and_note)
        try:
            yield
        finally:
            _look_up_with(look_up)
            name = type(self._fallback if self._fell_back else self._first).__name__
            ran(name, " ".join(self._tiles) or None, fell_back=self._fell_back and self._is_named)

    def _watch_fallback(self, fallback: Any) -> None:
        apply = fallback.apply

        def apply_and_note(*args: Any, **kwargs: Any) -> Any:
            self._fell_back = True
            return apply(*args, **kwargs)

        fallback.apply = apply_and_note


def _look_up_with(function: Any) -> None:
    for module in _TABLE_READERS:
        module.try_get_optimal_moe_config = function
