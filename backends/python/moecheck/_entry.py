"""Calls the reference and the verdicts in this process. harness/entry/requests.h lists the requests."""

import ctypes
import functools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from moecheck._declaration import Profile
from moecheck._dtypes import DTYPES, as_codes
from moecheck._params import flatten, for_file
from moecheck._program import entry_library

_TAKE_TENSOR = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p
)
_TAKE_TEXT = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_ERRORS = {1: ValueError, 2: MemoryError}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _entry_point() -> Any:
    function = ctypes.CDLL(str(entry_library())).moecheck_entry
    function.argtypes = [
        ctypes.c_char_p,
        ctypes.c_size_t,
        ctypes.c_void_p,
        ctypes.c_void_p,
        _TAKE_TENSOR,
        _TAKE_TEXT,
    ]
    return function


def as_tensor(value: Any) -> torch.Tensor:
    """Any array that speaks DLPack, where it is."""
    return value.detach() if isinstance(value, torch.Tensor) else from_dlpack(value)


def on_host(value: Any) -> torch.Tensor:
    return as_codes(as_tensor(value)).cpu().contiguous()


def profile_fields(profile: Profile | None) -> dict[str, Any]:
    return {"name": profile} if isinstance(profile, str) else flatten(profile or {})


def ask(
    fields: Mapping[str, Any], tensors: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Raises ValueError on bad input."""
    capsules = [on_host(tensor).__dlpack__() for tensor in tensors.values()]
    names = (ctypes.c_char_p * len(tensors))(*(name.encode() for name in tensors))
    # A DLManagedTensor begins with its DLTensor.
    pointers = (ctypes.c_void_p * len(tensors))(*(_capsule_pointer(each, b"dltensor") for each in capsules))
    results: dict[str, torch.Tensor] = {}
    texts: list[str] = []
    errors: list[BaseException] = []

    def take_tensor(name: bytes, dtype: bytes, rank: int, shape: Any, data: int) -> None:
        try:
            tensor = results[name.decode()] = torch.empty(
                shape[:rank], dtype=DTYPES[dtype.decode()], device="cpu"
            )
            ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    take_text = _TAKE_TEXT(lambda text: texts.append(text.decode(errors="replace")))
    status = _entry_point()(
        json.dumps(fields).encode(), len(tensors), names, pointers, _TAKE_TENSOR(take_tensor), take_text
    )
    if errors:
        raise errors[0]
    if status != 0:
        raise _ERRORS.get(status, RuntimeError)(texts[0])
    return json.loads(texts[0]), results


def run_reference(
    tensors: Mapping[str, Any], params: Mapping[str, Any], profile: Profile
) -> dict[str, torch.Tensor]:
    flat = {"op": "moe_layer", **for_file(params), "stages": flatten(params).get("stages", "")}
    return ask({"command": "reference", "params": flat, "profile": profile_fields(profile)}, tensors)[1]
