"""A back end's own tactics, which are called tiles here."""

import dataclasses
from typing import Any
from unittest import mock

from moecheck.adapters._options import require

DEFAULT = -1


def name_of(tile: Any) -> str:
    """Its fields, with dots between them."""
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


def first_candidate(runner: Any, tokens: int, hidden: int) -> Any:
    """The tile that it tries first when untuned, for a back end that tells."""
    if not hasattr(runner, "_candidate_tactics"):
        return DEFAULT
    return dataclasses.astuple(next(runner._candidate_tactics(tokens, hidden)))


def narrowed(config: Any, runner: Any, tile: str) -> Any:
    """A back end that compiles each tile to see if it is valid takes a list of those to consider."""
    if not hasattr(config, "tactics"):
        return config
    wanted = tuple(each for each in runner.tactics if name_of(dataclasses.astuple(each)) == tile)
    require(wanted, f"{tile} is not among its {len(runner.tactics)} tiles")
    return dataclasses.replace(config, tactics=wanted)
