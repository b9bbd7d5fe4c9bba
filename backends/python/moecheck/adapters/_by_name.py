"""What `--backend vllm` imports. Without the library it loads nothing, not even torch, so `list` is quick.

A line of names.txt, which the program reads too, holds a name, its MODULE.FUNCTION and its libraries.
Of libraries joined by |, any one will do.
"""

import importlib
import importlib.util
from pathlib import Path

from moecheck._declaration import Kernel, backend


def __getattr__(wanted: str) -> Kernel:
    for line in Path(__file__).with_name("names.txt").read_text().splitlines():
        name, target, *libraries = line.split()
        if name != wanted:
            continue
        choices = [library.split("|") for library in (*libraries, "torch")]
        missing = [names[0] for names in choices if not any(map(importlib.util.find_spec, names))]
        if missing:
            # Opening it fails on `requires`, with the reason, so it is never called.
            return backend(name=name, requires=missing)(lambda tensors, params: None)
        module, function = target.split(".")
        kernel: Kernel = getattr(importlib.import_module(f"moecheck.adapters.{module}"), function)
        return kernel
    raise AttributeError(wanted)
