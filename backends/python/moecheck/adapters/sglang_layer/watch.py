"""Hooks in SGLang that say what a call ran, and when it is compiling."""

import contextlib
import functools
import importlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from moecheck._reports import compiling
from moecheck.adapters.sglang_layer import tables

_TRITON = "sglang.srt.layers.moe.moe_runner.triton_utils"


@dataclass
class Seen:
    runners: list[str] = field(default_factory=list)
    tiles: list[str] = field(default_factory=list)  # rows of tuning tables, or else a description


_calls: list[Seen] = []


@contextlib.contextmanager
def watching() -> Iterator[Seen]:
    _calls.append(Seen())
    try:
        yield _calls[-1]
    finally:
        _calls.pop()


def install(runner: str) -> None:
    """Call it before a layer is loaded. The libraries of other runners need not be installed."""
    _watch_sglang()
    if runner == "humming":
        _watch_humming()
    if runner.startswith("flashinfer"):
        _watch_flashinfer()


@functools.cache
def _watch_sglang() -> None:
    _wrap("sglang.srt.layers.moe.moe_runner.runner", "MoeRunner.run", _note_runner)
    _wrap("sglang.srt.layers.moe.moe_runner.deep_gemm", "DeepGemmRunnerCore.run", _note_layout)
    _wrap(f"{_TRITON}.fused_moe", "try_get_optimal_moe_config", _note_tiles)
    _wrap("sglang.kernels.jit.utils.compile.loader", "_build_lock", _building)
    _wrap("triton.runtime.jit", "JITFunction._do_compile", _as_compiling("a Triton kernel"))
    _wrap(
        "sglang.srt.layers.deep_gemm_wrapper.compile_utils",
        "_compile_deep_gemm_one_type_all",
        _as_compiling("DeepGEMM's kernels for every batch size"),
    )


@functools.cache
def _watch_humming() -> None:
    for compiler in ("NVRTCCompiler", "NVCCCompiler"):
        _wrap("humming.jit.compiler", f"{compiler}._compile", _as_compiling("a Humming kernel"))
    _wrap("humming.layer", "HummingMethod.forward_layer", _with_one_row)


@functools.cache
def _watch_flashinfer() -> None:
    _wrap("flashinfer.jit.cpp_ext", "run_ninja", _as_compiling("a FlashInfer module"))
    _wrap("flashinfer.jit.core", "run_ninja", _as_compiling("a FlashInfer module"))


def _wrap(module: str, path: str, hook: Callable[..., Any]) -> None:
    """`hook` gets the original function, and then its arguments."""
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return hook(original, *arguments, **keywords)

    is_bound = hasattr(original, "__self__")
    setattr(owner, name, staticmethod(wrapped) if is_bound else wrapped)


def _as_compiling(what: str) -> Callable[..., Any]:
    def hook(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with compiling(what):
            return original(*arguments, **keywords)

    return hook


@contextlib.contextmanager
def _building(lock: Callable[..., Any], scope: Any) -> Iterator[None]:
    """SGLang holds this lock while it builds a module, and waits for it while another process does."""
    with compiling(f"SGLang's {scope.parent.name}"), lock(scope):
        yield


def _note_runner(run: Callable[..., Any], runner: Any, *arguments: Any, **keywords: Any) -> Any:
    if _calls:
        _calls[-1].runners.append(runner.runner_backend.value)
    return run(runner, *arguments, **keywords)


def _note_layout(run: Callable[..., Any], core: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
    if _calls:
        _calls[-1].tiles.append("masked" if inputs.use_masked_gemm else "compact")
    return run(core, inputs, *arguments, **keywords)


def _note_tiles(choose: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    result = choose(*arguments, **keywords)
    if _calls:
        _, (experts, _, width), _, dtype, tokens = arguments
        up, (down, _) = result
        kind = (experts, width, dtype, tuple(keywords["block_shape"] or ()), keywords["per_channel_quant"])
        row = tables.row_in_use(kind, tokens, up, down)
        _calls[-1].tiles.append(row or "x".join(str(up[f"BLOCK_SIZE_{axis}"]) for axis in "MNK"))
    return result


def _with_one_row(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Humming would compile its whole table, about 65 kernels, at the first call of each shape."""
    row = _row_for(keywords["tuning_config"], keywords["valid_shape_m"])
    return forward(*arguments, **{**keywords, "tuning_config": row})


@functools.cache
def _row_for(table: str, routes: int) -> str:
    """From 0, since the launcher also looks up 1."""
    rows = [[0, high, tiles] for low, high, tiles in json.loads(table) if low < routes <= high]
    return json.dumps(rows) if rows else table
