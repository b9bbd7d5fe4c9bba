"""Backends that announce compilation, or have tuning tables."""

import functools
import time

import moecheck


@functools.cache
def compile_once():
    with moecheck.compiling("the kernel"):
        time.sleep(3)


@moecheck.backend(stages=[])
def compiles(tensors, params):
    compile_once()
    return moecheck.reference(tensors, params)["out"]


def tuned_rows():
    ends = {"4": (1, 4), "64": (5, 64)}
    return [
        moecheck.TunedRow(
            table,
            row,
            "tuned",
            [f"bf16 hidden=64 intermediate=32 experts={experts} tokens={count}" for count in tokens],
        )
        for table, experts in (("E=4,block=[1,1].json", 4), ("E=8.json", 8))
        for row, tokens in ends.items()
    ]


@moecheck.backend(tactics=["tuned"], tuning_tables=tuned_rows, stages=[])
def tuned(tensors, params):
    table = "E=4,block=[1,1].json" if params["experts"] == 4 else "E=8.json"
    moecheck.ran("Tuned", config=f"{table}[{4 if len(tensors['x']) <= 4 or params['experts'] == 8 else 64}]")
    return moecheck.reference(tensors, params)["out"]
