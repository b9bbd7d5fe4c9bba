"""From SGLang's tuning tables to cases."""

import json

import pytest

from moecheck.adapters.sglang_layer import tables

H100 = "NVIDIA_H100_80GB_HBM3"
TILES = {"BLOCK_SIZE_M": 16}


def table(*keys):
    return dict.fromkeys(keys, TILES)


def batches(row):
    return [int(dict(word.split("=") for word in case.split()[1:])["tokens"]) for case in row.cases]


@pytest.mark.parametrize("keys", [[1, 2, 4, 8, 16, 24, 32, 48], [48, 8, 1, 16, 3], [4], [0, 1, 2, 3]])
def test_each_range_is_exactly_the_batches_that_use_its_row(keys):
    used = {}
    for tokens in range(1, 2 * max(keys) + 1):
        distances = [abs(key - tokens) for key in keys]
        used.setdefault(keys[distances.index(min(distances))], []).append(tokens)
    assert tables.token_ranges(keys) == {key: (sizes[0], sizes[-1]) for key, sizes in used.items()}


@pytest.mark.parametrize(
    ("suffix", "start"),
    [
        ("", "bf16 experts=32 top_k=8 hidden=1024 intermediate=256"),
        (",dtype=fp8_w8a8", "fp8_tensor scales=static "),
        (",dtype=fp8_w8a8,per_channel_quant=True", "fp8_channel "),
        (",dtype=fp8_w8a8,block_shape=[128, 128]", "fp8_block "),
        (",dtype=int8_w8a8,per_channel_quant=True", "int8 "),
        (",dtype=int8_w8a16", "int8_group_a16 group_size=32 experts=32 top_k=8 hidden=1024 intermediate=256"),
        # N counts the bytes of a row of W2.
        (",dtype=int4_w4a16", "int4_a16 group_size=32 experts=32 top_k=8 hidden=1024 intermediate=512"),
    ],
)
def test_a_name_gives_the_layer(suffix, start):
    name = f"E=32,N=256,device_name={H100}{suffix}.json"
    first, last = tables.rows_of({name: table(1, 256)}, H100, "triton")
    assert (first.table, first.row, first.tactic) == (name, "1", "triton")
    assert all(case.startswith(start) for case in (*first.cases, *last.cases))
    assert (batches(first), batches(last)) == ([1, 128], [129, 512])


def test_other_devices_and_schemes_have_no_rows():
    names = [
        "E=8,N=64,device_name=NVIDIA_H200_NVL.json",
        "E=8,N=64,device_name=NVIDIA_H200,dtype=int8_w8a8,block_shape=[128, 128].json",
        "causal_conv1d_fwd_sm_90.json",
    ]
    assert tables.rows_of({name: table(1) for name in names}, "NVIDIA_H200", "triton") == []


@pytest.mark.parametrize("suffix", ["", ",dtype=fp8_w8a8"])
def test_the_second_gemms_table_adds_its_ends_to_the_first(suffix):
    stem = f"E=8,N=64,device_name={H100}{suffix}"
    rows = tables.rows_of(
        {f"{stem}.json": table(1, 16), f"{stem}_down.json": table(1, 4, 64)}, H100, "triton"
    )
    assert {row.table for row in rows} == {f"{stem}.json"}
    assert [batches(row) for row in rows] == [[1, 2, 3, 8], [9, 32, 34, 35, 128]]


def test_the_second_gemms_table_alone_is_a_table():
    name = f"E=8,N=64,device_name={H100}_down.json"
    assert [row.table for row in tables.rows_of({name: table(1)}, H100, "triton")] == [name]


def test_the_installed_tritons_table_wins_and_then_the_newest(tmp_path):
    for version, names in {"3_2_0": "abc", "3_6_0": "a", "3_10_0": "ab"}.items():
        (tmp_path / f"triton_{version}").mkdir()
        for name in names:
            (tmp_path / f"triton_{version}" / f"{name}.json").write_text(json.dumps({}))
    found = {name: path.parent.name for name, path in tables.reachable_files(tmp_path, "3.6.0").items()}
    assert found == {"a.json": "triton_3_6_0", "b.json": "triton_3_10_0", "c.json": "triton_3_2_0"}
