"""Tells the harness when a library under vLLM compiles. DeepGEMM does so inside its launch, unseen."""

import functools
import importlib
import inspect
import sys
from typing import Any

from moecheck._reports import compiling

# The module, the class in it, the method, and what it compiles.
_ENTRIES = (
    ("triton.runtime.jit", "JITFunction", "_do_compile", "a Triton kernel"),
    ("torch._dynamo.output_graph", "OutputGraph", "call_user_compiler", "a graph of torch.compile"),
    ("humming.jit.compiler", "Compiler", "compile", "a Humming kernel"),
    ("flashinfer.jit.core", "JitSpec", "build_and_load", "a FlashInfer module"),
    ("cutlass.base_dsl.compiler", "CompileCallable", "_compile", "a CuTe DSL kernel"),
)


def watch_compilers() -> None:
    """Covers the libraries that vLLM has imported by now. Picking a kernel imports its library."""
    for entry in _ENTRIES:
        if entry[0].partition(".")[0] in sys.modules:
            _watch(*entry)


@functools.cache
def _watch(module: str, class_name: str, method: str, what: str) -> None:
    try:
        owner = getattr(importlib.import_module(module), class_name)
        original = inspect.getattr_static(owner, method)
    except (ImportError, AttributeError):
        return  # in a release without this entry, compilation counts against the call's limit
    function = getattr(original, "__func__", original)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with compiling(what):
            return function(*args, **kwargs)

    setattr(owner, method, classmethod(watched) if isinstance(original, classmethod) else watched)
