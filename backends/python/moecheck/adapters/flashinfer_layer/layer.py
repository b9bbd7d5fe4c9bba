"""A `MoELayer` with its prepared weights, as one tactic runs it."""

import functools
from typing import Any

import torch

from moecheck._declaration import Params, Tensors
from moecheck._reports import ran
from moecheck.adapters._flashinfer import watch_compilers
from moecheck.adapters._options import require
from moecheck.adapters._weights import first_local_expert
from moecheck.adapters.flashinfer_layer import inputs, loading, profiles, tactics, tiles
from moecheck.adapters.flashinfer_layer.backends import Backend, device
from moecheck.adapters.flashinfer_layer.configuration import moe_config
from moecheck.adapters.flashinfer_layer.refusals import passing_refusals_on
from moecheck.adapters.flashinfer_layer.workspaces import Workspaces, is_checked_call

_TILES_SHOWN = 4


def unbuilt_runner(backend: Backend, weights: Tensors, params: Params, first_expert: int = 0) -> Any:
    """Refuses as `MoELayer` does, with the one back end's reason and before anything is compiled."""
    with passing_refusals_on():
        config = moe_config(weights, params, backend.quant, (backend.config,), first_expert)
    try:
        runner = backend.runner_class(config, device=device())
        runner.check_support()
    except (NotImplementedError, ValueError, RuntimeError) as error:  # as MoELayer takes them
        raise NotImplementedError(f"{backend.name}: {error}") from None
    loading.require_loadable(backend, weights, params)
    return runner


class Layer:
    def __init__(self, weights: Tensors, params: Params) -> None:
        from flashinfer.fused_moe.api import MoEWeightPack
        from flashinfer.fused_moe.layer import MoELayer

        watch_compilers()
        self._tactic = tactics.named(weights, params)
        self._weights = MoEWeightPack()
        self._x_multiplier = weights["x_scale"].reciprocal() if "x_scale" in weights else None
        self._workspaces = Workspaces()
        self._tile_by_tokens: dict[int, Any] = {}
        has_map = all(map(loading.takes_expert_map, self._tactic.pool))
        first_expert = 0 if has_map else first_local_expert(weights)
        self._pool: list[Backend] = []
        configs, reasons = [], []
        for backend in self._tactic.pool:
            try:
                configs.append(self._load(backend, weights, params, first_expert))
                self._pool.append(backend)
            except NotImplementedError as refusal:
                reasons.append(refusal)
        if not configs:
            raise reasons[0]
        with passing_refusals_on():
            config = moe_config(weights, params, self._pool[0].quant, tuple(configs), first_expert)
            self._layer = MoELayer(config, device())

    def _load(self, backend: Backend, weights: Tensors, params: Params, first_expert: int) -> Any:
        runner = unbuilt_runner(backend, weights, params, first_expert)
        key = backend.owner_of_weights.runner_class.backend_key
        with passing_refusals_on():
            self._weights.prepare_for(
                key, loading.view_of(backend, weights, params, runner.config.activation)
            )
        tile = self._tactic.tile
        return backend.config if tile is None else tiles.narrowed(backend.config, runner, tile)

    def tile_names(self, tensors: Tensors, params: Params) -> list[str]:
        if candidates := tiles.candidates(self._layer.runners[0], *tensors["x"].shape):
            return list(map(tiles.name_of, candidates))
        return list(tiles.valid_tiles(self._layer, self.admit(tensors, params), self._weights))

    def admit(self, tensors: Tensors, params: Params) -> Any:
        """Packs the activations. The first call of each batch size may refuse, or tune."""
        with passing_refusals_on():
            activations = inputs.activation_pack(self._pool, tensors, params, self._x_multiplier)
        if activations.num_tokens not in self._tile_by_tokens:
            takers = [runner for runner in self._layer.runners if runner.accepts(activations, self._weights)]
            require(
                takers,
                f"{self._pool[0].name} has no kernel for {activations.num_tokens} tokens at these sizes",
            )
            with passing_refusals_on():
                for index in self._layer._eligible_runners(activations, self._weights):
                    pack = self._layer.runners[index].pack_inputs
                    self._workspaces.find_in(functools.partial(pack, activations, self._weights))
            self._tile_by_tokens[activations.num_tokens] = self._choose_tile(activations)
        return activations

    def _choose_tile(self, activations: Any) -> Any:
        from flashinfer.autotuner import autotune

        wanted = self._tactic.tile
        if self._tactic.tuned:
            with autotune():
                self._layer(activations, self._weights)
            return self._last_winner()[1]
        if wanted is None:
            return tiles.DEFAULT
        valid = tiles.valid_tiles(self._layer, activations, self._weights)
        some = f"; it has {len(valid)}, such as {', '.join(list(valid)[:_TILES_SHOWN])}" if valid else ""
        require(wanted in valid, f"{wanted} is no valid tile for this case{some}")
        return valid[wanted]

    def _last_winner(self) -> tuple[Any, Any]:
        runner, tile = next(reversed(self._layer._winners.values()))
        return runner, tile

    def profile(self, tokens: int, params: Params) -> dict[str, Any]:
        """For a batch size that has been admitted."""
        backend, tile = self._pool[0], self._tile_by_tokens[tokens]
        if tile == tiles.DEFAULT:
            tile = next(iter(tiles.candidates(self._layer.runners[0], tokens, params["hidden"])), tile)
        return profiles.of_backend(backend) | profiles.of_tile(backend, tile, params)

    def __call__(self, tensors: Tensors, params: Params) -> torch.Tensor:
        activations = self.admit(tensors, params)
        if is_checked_call():
            self._workspaces.poison()
        if self._tactic.tuned:
            result = self._layer(activations, self._weights)
            runner, tile = self._last_winner()
        else:
            # The layer's own call would take a tile that another tactic has left in the autotuner's cache.
            (runner,), tile = self._layer.runners, self._tile_by_tokens[activations.num_tokens]
            result = self._layer._run_tactic(activations, self._weights, (0, tile))
        ran(type(runner).__name__, None if tile == tiles.DEFAULT else tiles.name_of(tile))
        out: torch.Tensor = _each_route(params["top_k"], *result) if params["unsummed"] else result
        return out


def _each_route(top_k: int, rows: torch.Tensor, weights: torch.Tensor, row_of: torch.Tensor) -> torch.Tensor:
    """Without its final sum, a back end returns GEMM2's rows, the weights, and each route's row or -1."""
    row_of = row_of.reshape(-1, top_k, 1)
    weighted = rows[row_of[..., 0].clamp(min=0)].float() * weights.reshape(row_of.shape).float()
    return torch.where(row_of < 0, 0, weighted).to(rows.dtype)
