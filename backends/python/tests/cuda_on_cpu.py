"""Makes tensors on the CPU pass for CUDA tensors, so that a library's Python can run up to its launches."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_CUDA = torch.device("cuda", 0)


def _on_cpu(value: Any) -> Any:
    is_cuda = (
        value.type == "cuda" if isinstance(value, torch.device) else value is not None and value == "cuda"
    )
    return torch.device("cpu") if is_cuda is True else value


class _Disguise(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.device.__get__ and not args[0].is_meta:
            return _CUDA
        if func == torch.Tensor.is_cuda.__get__:
            return not args[0].is_meta
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        args = [_on_cpu(each) if isinstance(each, torch.device) else each for each in args]
        return func(
            *args, **{key: _on_cpu(each) if key == "device" else each for key, each in (kwargs or {}).items()}
        )


@contextlib.contextmanager
def cuda_on_cpu(capability: tuple[int, int]) -> Iterator[None]:
    properties = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=132)
    answers = {
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: capability,
        "get_device_properties": lambda *_: properties,
        "is_current_stream_capturing": lambda: False,
        "device": contextlib.nullcontext,
    }
    with mock.patch.multiple(torch.cuda, **answers), _Disguise():
        yield
