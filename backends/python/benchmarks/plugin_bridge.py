"""A C plug-in's layer as a Python backend, so that the same kernel can run in either worker.

MOECHECK_BRIDGED_PLUGIN names the library, and MOECHECK_BRIDGED_DEVICE the torch device of its tensors.
"""

import ctypes
import os
import weakref
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

import torch

import moecheck
from moecheck._declaration import Params, Tensors
from moecheck._params import for_file

DEVICE = os.environ["MOECHECK_BRIDGED_DEVICE"]
UNSUPPORTED = 1
VALUE_TYPES = (bool, int, float, str)  # in the order of MOECHECK_BOOL to MOECHECK_TEXT
VALUE_MEMBERS = ("integer", "integer", "real", "text")
DLPACK_DEVICES = {"cpu": 1, "cuda": 2}
DLPACK_CODES = {torch.int8: 0, torch.int32: 0, torch.int64: 0, torch.uint8: 1, torch.bfloat16: 4}
DLPACK_FLOAT = 2


def structure(**members: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(members.items())})


# The structures of <moecheck/backend.h>. A moecheck_tensor has its DLTensor spelled out.
Param = structure(key=c_char_p, type=c_int32, integer=c_int64, real=ctypes.c_double, text=c_char_p)
Tensor = structure(
    name=c_char_p,
    data=c_void_p,
    device_type=c_int32,
    device_id=c_int32,
    ndim=c_int32,
    code=c_uint8,
    bits=c_uint8,
    lanes=ctypes.c_uint16,
    shape=POINTER(c_int64),
    strides=POINTER(c_int64),
    byte_offset=c_int64,
)
Call = structure(
    size=c_size_t,
    params=POINTER(Param),
    param_count=c_size_t,
    inputs=POINTER(Tensor),
    input_count=c_size_t,
    outputs=POINTER(Tensor),
    output_count=c_size_t,
    tactic=c_char_p,
    workspace=c_void_p,
    workspace_size=c_size_t,
    stream=c_void_p,
    mark=c_void_p,
    mark_context=c_void_p,
)
Put = CFUNCTYPE(None, c_void_p, POINTER(Param))
Reply = structure(size=c_size_t, context=c_void_p, put=Put)
Backend = structure(
    size=c_size_t,
    abi_version=ctypes.c_uint32,
    describe=c_void_p,
    open=CFUNCTYPE(c_int32, c_int32, c_void_p, c_void_p),
    close=c_void_p,
    accept=CFUNCTYPE(c_int32, *3 * [c_void_p]),
    profile=CFUNCTYPE(c_int32, *3 * [c_void_p]),
    prepare=CFUNCTYPE(c_int32, *4 * [c_void_p]),
    release=CFUNCTYPE(None, *2 * [c_void_p]),
    workspace_size=CFUNCTYPE(c_int32, *5 * [c_void_p]),
    run=CFUNCTYPE(c_int32, *4 * [c_void_p]),
)


def ask(function: Any, *arguments: object) -> Params:
    """Calls a function of the plug-in, and returns its answers."""
    answers: Params = {}

    def put(_: object, pointer: Any) -> None:
        param = pointer.contents
        value = getattr(param, VALUE_MEMBERS[param.type])
        answers[param.key.decode()] = VALUE_TYPES[param.type](value.decode() if param.text else value)

    if status := function(*arguments, byref(Reply(ctypes.sizeof(Reply), None, Put(put)))):
        raise (NotImplementedError if status == UNSUPPORTED else RuntimeError)(answers.get("message"))
    return answers


def c_param(key: str, value: Any) -> Any:
    kind = VALUE_TYPES.index(type(value))
    return Param(key.encode(), kind, **{VALUE_MEMBERS[kind]: value.encode() if type(value) is str else value})


def c_tensor(name: str, tensor: torch.Tensor) -> Any:
    shape, strides = ((c_int64 * tensor.dim())(*sizes) for sizes in (tensor.shape, tensor.stride()))
    dtype = DLPACK_CODES.get(tensor.dtype, DLPACK_FLOAT), 8 * tensor.element_size(), 1
    return Tensor(
        name.encode(), tensor.data_ptr(), DLPACK_DEVICES[DEVICE], 0, tensor.dim(), *dtype, shape, strides
    )


def c_call(tensors: Tensors, params: Params) -> Any:
    values = [c_param(*item) for item in for_file(params).items()]
    inputs = [
        c_tensor(name, t) for name, t in tensors.items() if name not in ("out", "workspace", "prepared")
    ]
    outputs = [c_tensor("out", tensors["out"])] if "out" in tensors else []
    call = Call(ctypes.sizeof(Call), tactic=params["tactic"].encode())
    call.params, call.param_count = (Param * len(values))(*values), len(values)
    call.inputs, call.input_count = (Tensor * len(inputs))(*inputs), len(inputs)
    call.outputs, call.output_count = (Tensor * len(outputs))(*outputs), len(outputs)
    if "workspace" in tensors:
        call.workspace, call.workspace_size = tensors["workspace"].data_ptr(), len(tensors["workspace"])
    call.stream = torch.cuda.current_stream().cuda_stream if DEVICE == "cuda" else None
    return byref(call)


library = ctypes.CDLL(os.environ["MOECHECK_BRIDGED_PLUGIN"])
library.moecheck_get_backend.restype = POINTER(Backend)
plugin = library.moecheck_get_backend().contents
instance = c_void_p()
ask(plugin.open, 0, byref(instance))
description = ask(CFUNCTYPE(None, c_void_p)(plugin.describe))


def with_output(tensors: Tensors) -> Tensors:
    return {**tensors, "out": torch.empty_like(tensors["x"])}


def accept(tensors: Tensors, params: Params) -> bool:
    if params["op"] != "moe_layer" or params["unsummed"]:
        return False
    ask(plugin.accept, instance, c_call(with_output(tensors), params))
    return True


def profile(tensors: Tensors, params: Params) -> Params:
    return ask(plugin.profile, instance, c_call(with_output(tensors), params)) if plugin.profile else {}


def prepare(weights: Tensors, params: Params) -> Tensors:
    prepared = c_void_p()
    if plugin.prepare:
        ask(plugin.prepare, instance, c_call(weights, params), byref(prepared))
        weakref.finalize(prepared, plugin.release, instance, prepared.value)
    return {**weights, "prepared": prepared}


def workspace(tensors: Tensors, params: Params) -> int:
    size = c_size_t()
    if plugin.workspace_size:
        ask(plugin.workspace_size, instance, tensors["prepared"], c_call(tensors, params), byref(size))
    return size.value


@moecheck.backend(
    name="bridged",
    device=DEVICE,
    tactics=description.get("tactics", "default").split(","),
    accept=accept,
    profile=profile,
    prepare=prepare,
    workspace=workspace,
    output_buffers=True,
)
def layer(tensors: Tensors, params: Params) -> None:
    ask(plugin.run, instance, tensors["prepared"], c_call(tensors, params))
