"""From a case's routing to the ids and weights that a library's experts take."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from moecheck._declaration import Params, Tensors
from moecheck.adapters._options import require

FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Router:
    """A router in the terms that vLLM, SGLang and AITER share."""

    top_k: int
    score: str
    renormalize: bool
    scale: float
    groups: int
    kept_groups: int
    bias: torch.Tensor | None


# Takes x and the logits, and gives weights and ids.
Select = Callable[[torch.Tensor, torch.Tensor, Router], tuple[torch.Tensor, torch.Tensor]]


def router_of(tensors: Tensors, params: Params) -> Router:
    routing, bias = params["routing"], tensors.get("bias")
    score, post = routing["score"], routing["post"]
    if score == "none" and bias is None:
        # Choosing before a monotonic function is choosing after it.
        score, post = {"softmax": ("softmax", "sum"), "sigmoid": ("sigmoid", "none")}.get(post, (score, post))
    require(score != "none" and post in ("sum", "none"), f"it has no router with score={score} post={post}")
    require(routing["score_dtype"] == "f32", "its router's scores are float32")
    require("valid_tokens" not in routing, "its router is not told of padding")
    if routing["n_group"] > 1:
        rule = "max" if bias is None else "top2"
        require(routing["group_score"] == rule, "its groups score by top2 with a bias, and by max without")
        require(bias is None or routing["mask"] == "-inf", "its router masks groups with -inf")
    if bias is not None and routing["bias_dtype"] == "bf16":
        bias = bias.bfloat16().float()
    groups = max(routing["n_group"], 1)
    kept_groups = routing["topk_group"] if groups > 1 else 1
    return Router(params["top_k"], score, post == "sum", routing["scale"], groups, kept_groups, bias)


def logits_of(tensors: Tensors, params: Params) -> torch.Tensor:
    """The router GEMM is a plain linear layer in every framework."""
    if "logits" in tensors:
        logits: torch.Tensor = tensors["logits"]
        return logits
    bias = tensors.get("router_bias")
    wide = torch.nn.functional.linear(tensors["x"].float(), tensors["router_weight"].float(), bias)
    return wide.to(FLOATS[params["routing"]["logits_dtype"]])


@dataclass(frozen=True)
class Routes:
    ids: torch.Tensor
    weights: torch.Tensor
    experts: int  # how many ids there are
    has_gaps: bool  # if so, slots without an expert hold the id -1
    stages: Tensors  # of the library's own routing

    def on_this_rank(self, tensors: Tensors) -> "Routes":
        """Returns these routes with indices into this rank's weights in place of ids."""
        if "expert_map" not in tensors:
            return self
        local = tensors["expert_map"][self.ids.clamp(min=0)].to(self.ids.dtype)
        ids = torch.where(self.ids < 0, -1, local)
        return replace(self, ids=ids, experts=tensors["w2"].shape[0], has_gaps=True)

    def ids_with_spare(self) -> torch.Tensor:
        """Returns the ids for a library in which the id after the last expert's means no expert."""
        return torch.where(self.ids < 0, self.experts, self.ids) if self.has_gaps else self.ids


class _GapFinder:
    """Mapping ids would add kernels to every timing, so it is done only for cases that need it.

    A graph cannot look at data, and keeps the answer of the eager call that comes before each capture.
    """

    def __init__(self) -> None:
        self._found = False

    def __call__(self, ids: torch.Tensor, experts: int) -> bool:
        if not is_capturing(ids):
            self._found = bool(((ids < 0) | (ids >= experts)).any())
        return self._found


_has_gaps = _GapFinder()


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def routes_of(tensors: Tensors, params: Params, select: Select | None = None) -> Routes:
    """The given routes, or those of the library's router; then one to a fused shared expert, with id E."""
    experts = params["experts"]
    if "topk_ids" in tensors:
        ids, weights = tensors["topk_ids"], tensors["topk_weights"]
        gaps = _has_gaps(ids, experts)
        ids = torch.where((ids < 0) | (ids >= experts), -1, ids) if gaps else ids
        routes = Routes(ids, weights, experts, gaps, {})
    else:
        assert select is not None
        logits = logits_of(tensors, params)
        weights, ids = select(tensors["x"], logits, router_of(tensors, params))
        weights = weights.to(FLOATS[params["routing"]["weight_dtype"]]).float()
        stages = {"topk_ids": ids, "topk_weights": weights}
        routes = Routes(ids, weights, experts, False, stages)
    return _with_shared_route(routes, params) if params.get("shared_fused") else routes


def _with_shared_route(routes: Routes, params: Params) -> Routes:
    ranks = params.get("ep_size", 1)
    tokens = torch.arange(len(routes.ids), device=routes.ids.device)
    slot = torch.where(tokens % ranks == params.get("ep_rank", 0), routes.experts, -1).to(routes.ids.dtype)
    ids = torch.cat((routes.ids, slot[:, None]), dim=1)
    weights = torch.nn.functional.pad(routes.weights, (0, 1), value=1.0)
    return Routes(ids, weights, routes.experts + 1, routes.has_gaps or ranks > 1, routes.stages)
