"""A back end's own tactics, which are called tiles here."""

import dataclasses
from typing import Any
from unittest import mock

from moecheck.adapters._options import require

DEFAULT = -1


def name_of(tile: Any) -> str:
    """A tile's name is its fields, with dots between them."""
    if isinstance(tile, tuple | list):
        return ".".join(map(name_of, tile))
    return str(int(tile) if isinstance(tile, bool) else tile)


def valid_tiles(layer: Any, activations: Any, weights: Any) -> dict[str, Any]:
    """All that the autotuner could pick for these inputs, by name, for a `MoELayer` of one back end."""

    # Some back ends time each GEMM's tiles first, and offer pairs of the fastest. Any could be among them.
    def every_tile(_: str, runners: list[Any], __: Any, inputs: Any, **___: Any) -> Any:
        return runners[0].get_valid_tactics(inputs, None)

    with mock.patch.object(layer.tuner, "rank_tactics", every_tile):
        (candidate,) = layer._tuning_candidates(activations, weights)
    return {name_of(tile): tile for tile in candidate["tactics"] if tile != DEFAULT}


def candidates(runner: Any, tokens: int, hidden: int) -> list[Any]:
    """For a back end that must compile a tile to know if it is valid: those that it would try, in order."""
    if not hasattr(runner, "_candidate_tactics"):
        return []
    return [dataclasses.astuple(tile) for tile in runner._candidate_tactics(tokens, hidden)]


def narrowed(config: Any, runner: Any, tile: str) -> Any:
    """Such a back end takes a list of the tiles to consider, and then compiles no others."""
    if not hasattr(config, "tactics"):
        return config
    wanted = tuple(each for each in runner.tactics if name_of(dataclasses.astuple(each)) == tile)
    require(wanted, f"{tile} is not among its {len(runner.tactics)} tiles")
    return dataclasses.replace(config, tactics=wanted)
