"""Asks FlashInfer about a case before its weights exist.

It validates sizes, lists tiles and tunes only on real tensors, so it gets blank ones of the case's shapes.
"""

import os
import random
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require
from moecheck.adapters.flashinfer_layer import inputs, tactics
from moecheck.adapters.flashinfer_layer.backends import all_backends, device
from moecheck.adapters.flashinfer_layer.configuration import require_expressible
from moecheck.adapters.flashinfer_layer.layer import Layer, unbuilt_runner

_TILES_VARIABLE = "MOECHECK_FLASHINFER_TILES"
_E8M0_ONE, _E4M3_ONE = 127, 56

_profiles: dict[str, dict[str, Any]] = {}


def profile_or_refusal(tensors: Tensors, params: Params) -> dict[str, Any] | None:
    """It also tunes: the profile may depend on the tile, and a checked call would time the poison too."""
    key = _key(tensors, params)
    if key not in _profiles:
        _rehearsed(tensors, params)
    return _profiles[key] or None


def offered_tactics(tensors: Tensors, params: Params) -> list[str]:
    """`auto`, and each back end that takes the case: untuned, and with a sample of its tiles."""
    require_expressible(tensors, params)
    sample_size = _sample_size()
    names, reasons = [], []
    for backend in all_backends(params):
        own, tiles = {**params, "tactic": backend.name}, []
        try:
            layer, blank = _rehearsed(tensors, own)
            tiles = layer.tile_names(blank, own) if sample_size != 0 else []
        except NotImplementedError as refusal:
            reasons.append(str(refusal))
            continue
        except Exception:
            pass  # its own tactic meets the same error, and reports it without stopping the others
        if sample_size is not None and sample_size < len(tiles):
            # Each shape draws its own, so a suite covers many for the price of few.
            tiles = random.Random(_key(tensors, params)).sample(tiles, sample_size)
        names += [backend.name, *(f"{backend.name}:{tile}" for tile in tiles)]
    nothing = "no back end of MoELayer is for this device, scheme and dtype"
    require(names, "; ".join(dict.fromkeys(reasons)) or nothing)
    return [tactics.AUTO, *names]


def _rehearsed(tensors: Tensors, params: Params) -> tuple[Layer, Tensors]:
    pool = tactics.named(tensors, params).pool
    inputs.routing_mode(pool, params)
    if len(pool) == 1:
        unbuilt_runner(pool[0], tensors, params)  # most refusals need no memory
    blank = _blank(tensors, params)
    layer = Layer(blank, params)
    layer.admit(blank, params)
    _profiles[_key(tensors, params)] = layer.profile(len(tensors["x"]), params)
    return layer, blank


def _sample_size() -> int | None:
    """Returns how many tiles a case draws, or None for all."""
    text = os.environ.get(_TILES_VARIABLE, "1")
    if text != "all" and not text.isdecimal():
        raise ValueError(f"{_TILES_VARIABLE} must be a number or all, not {text!r}")
    return None if text == "all" else int(text)


def _key(tensors: Tensors, params: Params) -> str:
    return repr((params, {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()}))


def _blank(tensors: Tensors, params: Params) -> Tensors:
    """Zeros under scales of 1, with routes spread evenly, and this rank's experts in a row."""

    def filled(name: str, like: torch.Tensor) -> torch.Tensor:
        one = _E4M3_ONE if params["scheme"] == "nvfp4" else _E8M0_ONE
        value = 0 if "_scale" not in name else one if like.dtype == torch.uint8 else 1
        return torch.full(like.shape, value, dtype=like.dtype, device=device())

    blank, experts = {name: filled(name, like) for name, like in tensors.items()}, params["experts"]
    if (ids := blank.get("topk_ids")) is not None:
        ids.copy_(torch.arange(ids.numel()).reshape(ids.shape) % experts)
    if (expert_map := blank.get("expert_map")) is not None:
        local = torch.arange(experts)
        expert_map.copy_(torch.where(local < len(blank["w2"]), local, -1))
    return blank
