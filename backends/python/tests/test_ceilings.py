from types import SimpleNamespace

import torch

from moecheck._worker import ceilings


def test_fp8_scales_are_passed_by_name(monkeypatch):
    def as_in_torch_2_4(a, b, *, bias=None, out_dtype=None, scale_a=None, scale_b=None):
        return scale_a, scale_b

    monkeypatch.setattr(torch, "_scaled_mm", as_in_torch_2_4)
    device = SimpleNamespace(allocate=lambda size: torch.empty(size, dtype=torch.uint8))
    assert [scale.item() for scale in ceilings._scaled_mm(device)(None, None)] == [1, 1]
