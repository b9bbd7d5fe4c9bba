"""The rows that `certify` gets of the tables that the real vLLM ships for an H100."""

import json
import re
from pathlib import Path

import pytest
from real_vllm import DECLARED
from vllm.model_executor.layers.fused_moe import fused_moe

from moecheck.adapters.vllm_layer.tables import row_of, token_ranges

FOLDER = Path(fused_moe.__file__).with_name("configs")


@pytest.fixture(scope="module")
def rows():
    return DECLARED.tuning_tables()


def test_every_row_of_the_devices_tables_is_there(rows):
    # moecheck has no scheme for the first, and vLLM never looks the others up.
    left_out = ("dtype=int8_w8a16", "dtype=float8", "dtype=bf16")
    files = [
        f for f in FOLDER.glob("*=NVIDIA_H100_80GB_HBM3[,.]*") if not any(word in f.name for word in left_out)
    ]
    shipped = {(f.name, key) for f in files for key in json.loads(f.read_text()) if key != "triton_version"}
    assert len(files) > 30
    assert {(row.table, row.row) for row in rows} == shipped


def test_vllm_looks_up_that_row_at_both_ends_and_another_beyond_them(rows):
    for row in rows:
        sizes = [{key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", case)} for case in row.cases]
        shape = (sizes[0]["experts"], sizes[0]["hidden"], sizes[0]["intermediate"])
        dtype = "fp8_w8a8" if row.cases[0].startswith("fp8") else None
        block = [128, 128] if row.cases[0].startswith("fp8_block") else None

        def used(tokens, shape=shape, dtype=dtype, block=block):
            return row_of(
                fused_moe._get_configured_moe_config(shape, dtype, tokens, block), shape, dtype, block
            )

        least, most, name = sizes[0]["tokens"], sizes[-1]["tokens"], f"{row.table}[{row.row}]"
        assert used(least) == used(most) == name
        assert least == 1 or used(least - 1) != name
        assert most == 2 * int(row.row) or used(most + 1) != name


def test_a_tie_goes_to_the_first_key_in_the_file():
    assert token_ranges([2, 4, 9]) == {2: (1, 3), 4: (4, 6), 9: (7, 18)}
    assert token_ranges([4, 2]) == {2: (1, 2), 4: (3, 8)}
