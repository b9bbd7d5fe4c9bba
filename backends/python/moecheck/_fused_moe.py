from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from moecheck._declaration import Kernel, Params, Tensors, backend, kernel_name

if TYPE_CHECKING:
    import torch


def fused_moe(
    fn: Callable[..., Any],
    schemes: Sequence[str] = ("bf16",),
    *,
    activations: Sequence[str] = ("silu",),
    id_dtype: torch.dtype | None = None,
    empty_batch: bool = False,
    **declarations: Any,
) -> Kernel:
    """Makes a backend of `fn(hidden_states, w1, w2, topk_weights, topk_ids, ...)`, which takes `schemes`.

    `fn` is sent only the options that its parameters name, and a case that needs another is unsupported.
    `declarations` are the keywords of `moecheck.backend`.
    """
    import torch

    from moecheck._ordinary.call import OrdinaryCall

    if isinstance(schemes, str) or isinstance(activations, str):
        raise TypeError("schemes and activations must be lists of names")
    call = OrdinaryCall(fn, schemes, activations, id_dtype or torch.int32)
    own_accept = declarations.pop("accept", None)
    own_prepare = declarations.pop("prepare", None)

    def accept(tensors: Tensors, params: Params) -> object:
        call.accept(tensors, params)
        if len(tensors["x"]) == 0 and not empty_batch:
            raise NotImplementedError("it does not declare empty_batch")
        return own_accept(tensors, params) if own_accept else None

    def prepare(weights: Tensors, params: Params) -> Tensors:
        held = call.prepare(weights, params)
        return dict(own_prepare(held, params)) if own_prepare else held

    def kernel(tensors: Tensors, params: Params) -> Any:
        return call(tensors, params)

    # Weights that need no preparing can be watched for stray writes.
    needs_prepare = own_prepare or set(schemes) - {"bf16", "fp16"} or "swigluoai" in activations
    kernel.__module__ = getattr(fn, "__module__", kernel.__module__)  # whose refusals count
    defaults: dict[str, Any] = {
        "name": kernel_name(fn),
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "features": ["routed_scale", "weight_on_act", "any_scheme"],
        "repeated_slots": False,
        "empty_slots": False,
        "stages": [],
    }
    return backend(**defaults | declarations, accept=accept, prepare=prepare if needs_prepare else None)(
        kernel
    )
