"""An INT8 accumulator that is too narrow wraps only on long sums of one sign, so smoke must hold some."""

import pytest
import torch

import moecheck


def int8_product(x, weights, weight_scales, bits):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    sums = ((x / scale).round().double() @ weights.double().T).long()
    half = 2 ** (bits - 1)
    return ((sums + half) % (2 * half) - half).float() * scale * weight_scales.flatten()


def kernel_with(first_bits, second_bits):
    def experts(hidden_states, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale):
        out = torch.zeros(hidden_states.shape)
        for e in topk_ids.unique().tolist():
            token, slot = torch.where(topk_ids == e)
            gate, up = int8_product(hidden_states[token].float(), w1[e], w1_scale[e], first_bits).chunk(2, -1)
            y = int8_product(torch.nn.functional.silu(gate) * up, w2[e], w2_scale[e], second_bits)
            out.index_add_(0, token, y * topk_weights[token, slot, None])
        return out.to(hidden_states.dtype)

    return moecheck.fused_moe(experts, schemes=["int8"])


SMOKE = {
    "suite": "smoke",
    "scheme": "int8",
    "tokens": 3,
    "no_identify": True,
    "no_properties": True,
    "shrink": 0,
}


def test_32_bits_pass():
    assert any(result["status"] == "pass" for result in moecheck.check(kernel_with(32, 32), **SMOKE))


@pytest.mark.parametrize("bits", [(24, 32), (32, 24)])
def test_24_bits_fail_in_either_gemm(bits):
    with pytest.raises(moecheck.CheckFailed, match="data=constant"):
        moecheck.check(kernel_with(*bits), **SMOKE)
