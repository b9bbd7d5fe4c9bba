from types import SimpleNamespace

import pytest
import torch

from moecheck._worker import ceilings


def test_fp8_scales_are_passed_by_name(monkeypatch):
    def as_in_torch_2_4(a, b, *, bias=None, out_dtype=None, scale_a=None, scale_b=None):
        return scale_a, scale_b

    monkeypatch.setattr(torch, "_scaled_mm", as_in_torch_2_4)
    device = SimpleNamespace(allocate=lambda size: torch.empty(size, dtype=torch.uint8))
    assert [scale.item() for scale in ceilings._scaled_mm(device)(None, None)] == [1, 1]


@pytest.mark.parametrize(("is_host", "bf16_peak"), [(True, 80), (False, 8)])
def test_no_peak_of_a_cpu_is_below_its_rate_in_float32(monkeypatch, is_host, bf16_peak):
    rates = {torch.float32: 80, torch.int8: 200}
    monkeypatch.setattr(ceilings, "_peak", lambda device, dtype, product: (rates.get(dtype, 8), 512))
    device = SimpleNamespace(
        is_host=is_host, allocate=lambda size: torch.empty(4, dtype=torch.uint8), microseconds_of=lambda _: 1
    )
    fields = ceilings.measure_ceilings(device)
    assert (fields["peak.bf16"], fields["peak.int8"]) == (bf16_peak, 200)
