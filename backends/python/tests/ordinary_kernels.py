"""Kernels with the signature of vLLM's fused_experts, and inputs made as its tests make them."""

import torch


def quantized_per_group(x, group):
    groups = x.float().unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def values_of(w, scale, zero, block_shape):
    if scale is None:
        return w.float()
    if block_shape is None:
        return w.float() * scale.reshape(-1, 1)
    if w.dtype == torch.uint8 and w.shape[1] == scale.shape[1] * block_shape[1]:
        return (w.float() - 128) * scale.float().repeat_interleave(block_shape[1], -1)
    if w.dtype == torch.uint8:
        codes = torch.stack((w & 15, w >> 4), -1).flatten(-2).float()
        zero = (
            8
            if zero is None
            else torch.stack((zero & 15, zero >> 4), 1).flatten(0, 1).repeat_interleave(block_shape[1], -1)
        )
        return ((codes - zero) * scale.float().repeat_interleave(block_shape[1], -1)).to(scale.dtype).float()
    spread = scale.repeat_interleave(block_shape[0], 0).repeat_interleave(block_shape[1], 1)
    return w.float() * spread[: len(w), : w.shape[1]]


def fused_experts(
    hidden_states,
    w1,
    w2,
    topk_weights,
    topk_ids,
    activation="silu",
    expert_map=None,
    use_fp8_w8a8=False,
    w1_scale=None,
    w2_scale=None,
    w1_zp=None,
    w2_zp=None,
    block_shape=None,
    use_fp8_w8a16=False,
    use_int8_w8a16=False,
):
    def quantize(x):
        return quantized_per_group(x, block_shape[1]) if use_fp8_w8a8 else x.float()

    ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    for e in range(len(w1)):
        token, slot = torch.where(ids == e)
        first, second = (
            values_of(w[e], *(None if part is None else part[e] for part in parts), block_shape)
            for w, *parts in ((w1, w1_scale, w1_zp), (w2, w2_scale, w2_zp))
        )
        z = (quantize(hidden_states[token]) @ first.T).to(hidden_states.dtype).float()
        if activation == "swigluoai":
            gate, up = z[:, 0::2].clamp(max=7), z[:, 1::2].clamp(-7, 7)
            h = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            gate, up = z.chunk(2, -1)
            h = getattr(torch.nn.functional, activation)(gate) * up
        y = quantize(h.to(hidden_states.dtype)) @ second.T
        out.index_add_(0, token, y * topk_weights[token, slot, None])
    return out.to(hidden_states.dtype)


def bf16_call(m=33, n=128, k=256, e=8, topk=2):
    torch.manual_seed(7)
    a = torch.randn(m, k, dtype=torch.bfloat16) / 10
    w1 = torch.randn(e, 2 * n, k, dtype=torch.bfloat16) / 10
    w2 = torch.randn(e, k, n, dtype=torch.bfloat16) / 10
    weights, ids = torch.randn(m, e).softmax(-1).topk(topk)
    return (a, w1, w2, weights, ids), {}


def block_fp8_call(block=128, flag="use_fp8_w8a8", **sizes):
    (a, w1, w2, weights, ids), _ = bf16_call(**sizes)
    codes = [((torch.rand(w.shape) - 0.5) * 2 * 448).to(torch.float8_e4m3fn) for w in (w1, w2)]
    scales = [torch.rand(len(w), w.shape[1] // block, w.shape[2] // block) * 1e-2 for w in (w1, w2)]
    options = {flag: True, "w1_scale": scales[0], "w2_scale": scales[1], "block_shape": [block, block]}
    return (a, *codes, weights, ids), options


def int8_call(group=None):
    (a, w1, w2, weights, ids), _ = bf16_call()
    codes, options = [], {"use_int8_w8a16": True, "block_shape": group and [0, group]}
    for name, w in (("w1", w1), ("w2", w2)):
        groups = w.float().unflatten(-1, (-1, group or w.shape[-1]))
        scale = (groups.abs().amax(-1, keepdim=True) / 126).bfloat16()
        levels = (groups / scale).round().flatten(-2)
        codes.append((levels + 128).byte() if group else levels.char())
        options[f"{name}_scale"] = scale.squeeze(-1) if group else scale.squeeze(-1).float()
    return (a, *codes, weights, ids), options


def int4_call(group=64, **sizes):
    (a, w1, w2, weights, ids), _ = bf16_call(**sizes)
    packed, options = [], {"block_shape": [0, group]}
    for name, w in (("w1", w1), ("w2", w2)):
        groups = w.float().unflatten(-1, (-1, group))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scale = ((high - low) / 15).bfloat16()
        zero = (-low / scale).round().clamp(0, 15)
        codes = (groups / scale + zero).round().clamp(0, 15).flatten(-2).byte()
        packed.append(codes[..., 0::2] | codes[..., 1::2] << 4)
        zero = zero.squeeze(-1).byte()
        options |= {f"{name}_scale": scale.squeeze(-1), f"{name}_zp": zero[:, 0::2] | zero[:, 1::2] << 4}
    return (a, *packed, weights, ids), options
