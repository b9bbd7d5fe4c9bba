"""Sees each tensor that a kernel allocates through torch's dispatcher, from Python or from C++."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_UNWRITTEN = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
_WRITTEN = frozenset(
    {"clone"} | {form.format(n) for n in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}
)
# The ops of every other namespace are custom ops.
_TORCHS_OWN = frozenset({"aten", "prim", "prims", "c10d", "_c10d_functional", "inductor", "profiler"})

_C: Any = torch._C
_FRAMES = _C._dynamo.eval_frame
_BELOW_MODES = _C._dispatch_keyset_full_after(_C.DispatchKey.Python)

# Gets the tensor, the function that made it, whether that wrote it, and whether it is pinned.
Listener = Callable[[torch.Tensor, str, bool, bool], None]


class Interception(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        TorchDispatchMode.__init__(self)
        self._listener = listener

    @classmethod
    def is_infra_mode(cls) -> bool:
        """Under any other mode torch.compile runs the eager code, which is not the kernel under test."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's way to skip it imports torch._dynamo, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        compiler = _FRAMES.set_eval_frame(None)
        try:
            if types or not isinstance(func, torch._ops.OpOverload):
                return func(*args, **(kwargs or {}))
            if func.namespace not in _TORCHS_OWN:
                return self._enter_custom_op(func, args, kwargs or {})
            return self._call(func, args, kwargs or {})
        finally:
            _FRAMES.set_eval_frame(compiler)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name in ("resize_", "resize_as_"):
            return _with_room_to_grow([args[0]], lambda: func(*args, **kwargs))
        if outs := _out_arguments(func, kwargs):
            return _with_room_to_grow(outs, lambda: func(*args, **kwargs))
        result = func(*args, **kwargs)
        if (name in _UNWRITTEN or name in _WRITTEN) and _has_plain_memory(result):
            self._listener(result, f"torch.{name}", name in _WRITTEN, bool(kwargs.get("pin_memory")))
        return result

    def _enter_custom_op(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """torch turns a mode off while the mode handles an op. This runs the op's body with the mode on."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not tensors or _C._len_torch_dispatch_stack():  # a mode of the kernel's own must see the op
            return func(*args, **kwargs)
        keys = functools.reduce(operator.or_, map(_C._dispatch_keys, tensors)) & _BELOW_MODES
        if hasattr(func, "redispatch"):
            with self:
                return func.redispatch(keys, *args, **kwargs)
        # torch 2.3 can only call a body by the key for which it was registered.
        for key in (keys.highestPriorityTypeId(), _C.DispatchKey.CompositeExplicitAutograd):
            if func.has_kernel_for_dispatch_key(key):
                with self:
                    return func._op_dk(key, *args, **kwargs)
        return func(*args, **kwargs)


def _has_plain_memory(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    return not (value.is_meta or value.is_quantized or value.is_nested) and value.numel() > 0


def _out_arguments(func: Any, kwargs: dict[str, Any]) -> list[Any]:
    if not (kwargs and func._schema.is_mutable):
        return []
    return [kwargs.get(argument.name) for argument in func._schema.arguments if argument.is_out]


def _with_room_to_grow(tensors: list[Any], op: Callable[[], Any]) -> Any:
    """An older torch cannot grow a storage that lies between guards, so a tensor that must leaves them."""
    fixed = [t for t in tensors if _has_plain_memory(t) and not t.untyped_storage().resizable()]
    layouts = [(tensor.storage_offset(), tensor.shape, tensor.stride()) for tensor in fixed]
    try:
        return op()
    except RuntimeError:
        if not fixed:
            raise
    for tensor, layout in zip(fixed, layouts, strict=True):
        tensor.set_(tensor.untyped_storage().clone(), *layout)
    return op()  # an error of another kind is raised again


def _never_compile_alone(code: CodeType) -> None:
    if hasattr(_FRAMES, "set_code_exec_strategy"):
        action = _FRAMES._FrameAction
        _FRAMES.set_code_exec_strategy(code, _FRAMES._FrameExecStrategy(action.SKIP, action.DEFAULT))
    elif hasattr(_FRAMES, "skip_code"):  # in older releases
        _FRAMES.skip_code(code)


# Called from a part of a kernel that torch.compile left uncompiled, it would be compiled for one `func` and
# then run in place of another.
_never_compile_alone(Interception.__torch_dispatch__.__code__)
