"""From the experts modules of a transformers model to a layer's tensors and parameters."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.nn import functional

from moecheck._declaration import Params, Tensors

_SCHEMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda g: functional.gelu(g, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda g: functional.relu(g).square(),
    "identity": lambda g: g,
}


def find_experts(model: torch.nn.Module, layers: Collection[int] | None) -> dict[str, Any]:
    """Finds the modules that take `(hidden_states, top_k_index, top_k_weights)`, by their names."""
    found = {
        name or type(module).__name__: module
        for name, module in model.named_modules()
        if hasattr(module, "down_proj") and hasattr(module, "is_transposed")
    }
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts module that follows transformers' experts interface; "
            "record its kernel with wrap()"
        )
    if layers is None:
        return found
    numbers = {name: int(next(iter(re.findall(r"(?:^|\.)(\d+)\.", name)), -1)) for name in found}
    missing = sorted(set(layers) - set(numbers.values()))
    if missing:
        raise ValueError(f"layers {missing} have no experts; these do: {sorted(set(numbers.values()))}")
    return {name: module for name, module in found.items() if numbers[name] in layers}


def describer(name: str, module: Any, used_experts_only: bool) -> Callable[..., tuple[Tensors, Params]]:
    """Refuses now what it could not record later."""
    down = module.down_proj
    if down.dtype not in _SCHEMES or down.is_meta:
        state = "offloaded" if down.is_meta else down.dtype
        raise ValueError(f"the weights of {name} are {state}; load the model with dtype=torch.bfloat16")
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{name} normalizes each expert's output, which is no step of a moecheck layer")
    params = {"op": "moe_layer", "scheme": _SCHEMES[down.dtype], **_activation_of(name, module)}

    def describe(*args: torch.Tensor, **kwargs: torch.Tensor) -> tuple[Tensors, Params]:
        x, ids, weights = (*args, *_in_order(kwargs))
        if x.dtype != down.dtype:
            raise ValueError(f"{name} was given {x.dtype} for weights of {down.dtype}")
        experts = _canonical_weights(module)
        if used_experts_only:
            experts, ids = _without_unused(experts, ids)
        return {"x": x, "topk_ids": ids, "topk_weights": weights, **experts}, params

    return describe


def _in_order(arguments: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Models name the ids and the weights in several ways."""
    return [arguments[k] for k in sorted(arguments, key=lambda k: (k != "hidden_states", "weight" in k))]


def _canonical_weights(module: Any) -> Tensors:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    weights = {"w13": getattr(module, first), "w2": module.down_proj}
    if module.is_transposed:
        weights = {name: tensor.mT for name, tensor in weights.items()}
    if module.has_bias:
        weights.update(b13=getattr(module, f"{first}_bias").float(), b2=module.down_proj_bias.float())
    if module.has_gate and not module.is_concatenated:
        for name in weights.keys() & {"w13", "b13"}:
            rows = weights[name].detach().cpu()
            weights[name] = torch.cat((rows[:, 0::2], rows[:, 1::2]), dim=1)
    return weights


def _without_unused(weights: Tensors, ids: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """The experts keep their order, and so does a sum by expert."""
    routed = (ids >= 0) & (ids < len(weights["w2"]))
    used = ids[routed].unique() if routed.any() else ids.new_zeros(1)
    kept = {name: tensor.detach()[used.to(tensor.device)] for name, tensor in weights.items()}
    return kept, torch.where(routed, torch.searchsorted(used, ids.contiguous()), -1)


def _activation_of(name: str, module: Any) -> Params:
    """Models define theirs in code, so it is found by comparing values."""
    magnitudes = torch.logspace(-2, 3, 40, dtype=torch.float64, device=module.down_proj.device)
    values = torch.cat((magnitudes, -magnitudes))
    g, u = torch.meshgrid(values, values, indexing="ij")
    if module.has_gate:
        z = torch.cat((g, u), dim=1) if module.is_concatenated else torch.stack((g, u), dim=2).flatten(1)
        actual = module._apply_gate(z)
    else:
        actual = module.act_fn(g.clone())
    for candidate in _candidates(module):
        if torch.allclose(actual.double(), _evaluate(candidate, g, u), rtol=1e-5, atol=1e-5):
            return candidate
    raise ValueError(f"the activation of {name} is none of moecheck's; record its kernel with wrap()")


def _candidates(module: Any) -> Iterator[Params]:
    def numbers(word: str) -> list[float]:
        own = vars(module).items()
        return [float(value) for key, value in own if word in key and type(value) in (int, float)]

    gated, limits = bool(module.has_gate), numbers("limit")
    for function, limit in itertools.product(_FUNCTIONS, [None, *limits]):
        yield {"activation": function, "gated": gated, "limit": limit}
    for alpha, beta, limit in itertools.product([1.0, *numbers("alpha")], [0.0, 1.0], [None, *limits]):
        yield {"activation": "silu", "gated": gated, "alpha": alpha, "beta": beta, "limit": limit}
    for limit in limits:
        yield {"activation": "silu_step", "gated": gated, "limit": limit}


def _evaluate(params: Params, g: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
    limit = torch.inf if params["limit"] is None else params["limit"]
    if params["activation"] == "silu_step":
        f = functional.silu(g).clamp(max=limit)
    else:
        alpha = params.get("alpha", 1.0)
        f = _FUNCTIONS[params["activation"]](alpha * g.clamp(max=limit)) / alpha
    return f * (u.clamp(-limit, limit) + params.get("beta", 0.0)) if params["gated"] else f
