"""Starts a worker: python _launch.py FILE_OR_MODULE FUNCTION.

The interpreter need not have moecheck installed, and one that has another version must not use it.
"""

import importlib.util
import os
import sys

IS_MOECHECK_WORKER = True  # moecheck.check looks for it in __main__


def _load_this_package() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.util.spec_from_file_location("moecheck", os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["moecheck"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["moecheck"])
    # As under `python -m`, modules are looked for in the working directory, and not beside this file.
    sys.path[:] = [os.getcwd(), *(p for p in sys.path if os.path.realpath(p) != os.path.realpath(folder))]


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"moecheck needs Python 3.10 or later, not {sys.executable}; set MOECHECK_PYTHON")
    _load_this_package()
    from moecheck._worker.server import serve

    source, function = sys.argv[1:]
    del sys.argv[1:]
    serve(source, function)
