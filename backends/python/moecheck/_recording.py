"""Writes live calls of MoE layers as case files."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from moecheck._declaration import Params, Tensors

if TYPE_CHECKING:
    import torch

Describe = Callable[..., tuple[Tensors, Params]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# All else may be a layer's weights, which are too large to copy before every call.
_INPUTS = ("x", "topk_ids", "topk_weights", "logits", "input_ids", "z", "a", "a_scale")


class Recording:
    """What `record` yields. `files` lists the cases written so far."""

    def __init__(self, folder: Path, calls: int) -> None:
        self.files: list[Path] = []
        self._folder = folder
        self._limit = calls
        self._calls: Counter[tuple[str, int]] = Counter()

    def wrap(self, kernel: _Function, describe: Describe | None = None, *, name: str = "") -> _Function:
        """A function to call in place of `kernel`, which it calls and records.

        `describe` takes the same arguments and returns the call's tensors and parameters in moecheck's terms.
        A kernel that takes `(tensors, params)` needs none. `name` starts the names of the files.
        """
        name = name or getattr(kernel, "__name__", "kernel")
        identity = name, id(kernel)  # two libraries may give their kernels one name

        @functools.wraps(kernel)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._calls[identity] >= self._limit or _is_capturing():
                return kernel(*args, **kwargs)
            tensors, params = _snapshot(*(describe or _as_given)(*args, **kwargs))
            returned = kernel(*args, **kwargs)
            self._write(name, tensors, params, returned)
            self._calls[identity] += 1
            return returned

        return cast(_Function, recorded)

    def _write(self, name: str, tensors: Tensors, params: Params, returned: Any) -> None:
        import torch

        from moecheck._case_file import write_case

        outputs = returned if isinstance(returned, Mapping) else {"out": returned}
        outputs = {key: value for key, value in outputs.items() if key not in tensors and value is not None}
        if not all(isinstance(value, torch.Tensor) for value in outputs.values()) or not outputs:
            raise TypeError(f"{name} must return a tensor, or a dict of them by name, to be recorded")
        device = next(iter(outputs.values())).device
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        with self._new_file(name) as path:
            source = f"{name} on {where}, torch {torch.__version__}"
            write_case(path, {**tensors, **outputs}, params, list(outputs), source=source)
        self.files.append(path)

    @contextlib.contextmanager
    def _new_file(self, name: str) -> Iterator[Path]:
        """Overwrites nothing, not even the file of another rank, and leaves nothing half written."""
        self._folder.mkdir(parents=True, exist_ok=True)
        stem, number = re.sub(r"[^\w.-]", "_", name).lstrip("."), 1
        while True:
            path = self._folder / f"{stem}-{number}.safetensors"
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
            number += 1
        try:
            yield path
        except BaseException:
            path.unlink()
            raise


@contextlib.contextmanager
def record(
    folder: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    *,
    layers: Collection[int] | None = None,
    calls: int = 1,
    used_experts_only: bool = False,
) -> Iterator[Recording]:
    """Writes a case file to `folder` for each of the first `calls` calls of each MoE layer.

    The layers are those of a transformers `model`, or only its `layers`, and the kernels given to `wrap`.
    `used_experts_only` leaves out a model's experts that got no token. Raises ValueError if nothing ran.
    """
    if calls < 1:
        raise ValueError(f"calls must be at least 1, not {calls}")
    recording = Recording(Path(folder), calls)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, recording, "_limit", 0)
        if model is not None:
            from moecheck._model_experts import describer, find_experts

            for name, module in find_experts(model, layers).items():
                describe = describer(name, module, used_experts_only)
                stack.enter_context(
                    _forward_replaced(module, recording.wrap(module.forward, describe, name=name))
                )
        yield recording
    if not recording.files:
        raise ValueError("nothing was recorded: no MoE layer or wrapped kernel ran inside the `with` block")


@contextlib.contextmanager
def _forward_replaced(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def _is_capturing() -> bool:
    """Nothing runs while a graph is captured, so there is nothing to record then."""
    import torch

    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _as_given(tensors: Tensors, params: Params) -> tuple[Tensors, Params]:
    return tensors, params


def _snapshot(tensors: Tensors, params: Params) -> tuple[Tensors, Params]:
    """Copies the arguments before the call, since a kernel may work in place."""
    import torch

    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in kept.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"'{name}' is a {type(tensor).__name__}; only canonical tensors can be recorded")
    kept.update({name: kept[name].detach().clone() for name in _INPUTS if name in kept})
    if "topk_weights" in kept:
        kept["topk_weights"] = kept["topk_weights"].float()
    return kept, dict(params)
