"""What DeepGEMM, matmul_ogs, Humming and the kernels between their GEMMs compute, on the CPU.

Unwritten rows hold NaN.
"""

from types import SimpleNamespace

import torch

from moecheck.tensors import dequantized

DEEPGEMM_BLOCK, HUMMING_BLOCK = 128, 8


def _activations(codes, scales):
    return codes.float() if scales is None else codes.float() * scales.repeat_interleave(128, dim=-1)


def _weights(scheme, codes, **parts):
    tensors = {"b": codes, **{f"b_{name}": part for name, part in parts.items() if part is not None}}
    return dequantized(tensors, {"scheme": scheme}, "b")


def deepgemm_bf16(rows, weights, out, expert_of_row, **_):
    out.fill_(torch.nan)
    for first in range(0, len(rows), DEEPGEMM_BLOCK):
        if (expert := expert_of_row[first]) >= 0:
            block = slice(first, first + DEEPGEMM_BLOCK)
            out[block] = rows[block].float() @ weights[expert].float().T


def deepgemm_fp8(a, b, out, expert_of_row, **_):
    deepgemm_bf16(_activations(*a), _weights("fp8_block", b[0], scale=b[1]), out, expert_of_row)


def deepgemm_masked_bf16(rows, weights, out, counts, expected_rows, **_):
    """It stores whole tiles into one matrix of all the blocks. Here the first expert's come last."""
    assert expected_rows > 0
    out.fill_(torch.nan)
    for expert in reversed(range(len(rows))):
        first = expert * rows.shape[1]
        tiles = slice(first, first + int(counts[expert] + -counts[expert] % DEEPGEMM_BLOCK))
        out.flatten(0, 1)[tiles] = rows.flatten(0, 1)[tiles].float() @ weights[expert].float().T


def deepgemm_masked_fp8(a, b, out, counts, expected_rows, **_):
    weights = _weights("fp8_block", b[0], scale=b[1])
    deepgemm_masked_bf16(_activations(*a), weights, out, counts, expected_rows)


def vllm_masked_activate_and_quantize(z, counts, *, quant_scale_fmt, clamp_limit):
    constants = {"clamp_limit": clamp_limit, "alpha": 1, "beta": 0}
    parts = vllm_activate_and_quantize(z.flatten(0, 1), use_ue8m0=False, **constants)
    return [part.unflatten(0, z.shape[:2]) for part in parts]


def vllm_quantize(values, group_size, use_ue8m0, out_q=None):
    assert values.is_contiguous() and not use_ue8m0
    scales = values.float().unflatten(1, (-1, group_size)).abs().amax(dim=2).clamp(min=1e-10) / 448
    codes = (values / scales.repeat_interleave(group_size, dim=1)).to(torch.float8_e4m3fn)
    return codes if out_q is None else out_q.copy_(codes), scales


def vllm_align(ids, block, experts, *, pad_sorted_ids):
    """An expert's routes come backward, and the experts of unused blocks are rubbish."""
    assert pad_sorted_ids and ids.dtype == torch.int32 and 0 <= ids.min() <= ids.max() < experts
    blocks = -(-(ids.numel() + experts * (block - 1)) // block)
    routes = torch.full((blocks, block), ids.numel(), dtype=torch.int32)
    owners, used = torch.zeros(blocks, dtype=torch.int32), 0
    for expert in ids.unique():
        for part in (ids.flatten() == expert).nonzero().flatten().flip(0).split(block):
            routes[used, : len(part)], owners[used] = part, expert
            used += 1
    return routes.flatten(), owners, torch.tensor([used * block])


def vllm_silu_and_mul(_, out, z):
    gate, up = z.chunk(2, dim=1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def vllm_activate_and_quantize(z, *, use_ue8m0, clamp_limit, alpha, beta):
    assert len(z) % 128 == 0
    gate, up = z.float().chunk(2, dim=1)
    if clamp_limit is not None:
        gate, up = gate.clamp(max=clamp_limit), up.clamp(-clamp_limit, clamp_limit)
    codes, scales = vllm_quantize(gate * torch.sigmoid(alpha * gate) * (up + beta), 128, use_ue8m0)
    return codes, scales.t().contiguous().t()


def vllm_gather(y, ids, weights, rows, expert_map, output_tensor):
    assert expert_map is None
    output_tensor.copy_(torch.where(ids[..., None] < 0, 0, y[rows] * weights[..., None]).sum(dim=1))


def matmul_ogs(x, w, bias, routing, *, precision_config, gather_indx=None, scatter_indx=None, **more):
    scale = precision_config.weight_scale
    weights = w.mT.float() if scale is None else _weights("mxfp4_a16", w.data.mT, scale=scale.data.mT)
    rows = x if gather_indx is None else x[gather_indx.src_indx // routing.top_k]
    y = torch.full((len(rows), weights.shape[1]), torch.nan)
    for row, expert in enumerate(torch.repeat_interleave(routing.counts)):
        y[row] = weights[expert] @ rows[row].float() + (0 if bias is None else bias[expert])
    if more.get("fused_activation"):
        alpha, *beta, limit = more["fused_activation"]
        limit = limit or torch.inf
        gate, up = y[:, 0::2].clamp(max=limit), y[:, 1::2].clamp(-limit, limit)
        y = gate * torch.sigmoid(alpha * gate) * (up + (beta or [1])[0])
    if scatter_indx is not None:
        slots = scatter_indx.src_indx.view(-1, routing.top_k)
        y = torch.where(slots[..., None] < 0, 0, (y * more["gammas"][:, None])[slots]).sum(dim=1)
    return y.to(x.dtype)


def humming_forward(config, inputs, *, weight, weight_scale, outputs, zero_point=None, bias=None, **more):
    schemes = {"float8e4m3": "fp8_block", "float4e2m1": "mxfp4_a16", "uint4": "int4_a16"}
    scheme = schemes[config.weight_schema.b_dtype]
    if zero_point is not None:
        zero_point = torch.stack([zero_point >> shift & 15 for shift in range(0, 32, 4)], dim=2).flatten(1, 2)
    scale = weight_scale.view(torch.uint8) if scheme == "mxfp4_a16" else weight_scale
    weights = _weights(scheme, weight.view(torch.uint8), scale=scale, zero=zero_point)
    assert weights.shape == (config.num_experts, config.shape_n, config.shape_k)
    rows = _activations(inputs, more["input_scale"])
    outputs.fill_(torch.nan)
    for place, route in enumerate(more["sorted_ids"][: more["num_tokens_padded"]].tolist()):
        if route < len(outputs):
            expert = more["expert_ids"][place // HUMMING_BLOCK]
            added = 0 if bias is None else bias[expert]
            outputs[route] = weights[expert] @ rows[route // more["top_k"]] + added


BEHAVIOURS = {
    "get_mk_alignment_for_contiguous_layout": lambda: DEEPGEMM_BLOCK,
    "m_grouped_bf16_gemm_nt_contiguous": deepgemm_bf16,
    "m_grouped_fp8_gemm_nt_contiguous": deepgemm_fp8,
    "m_grouped_bf16_gemm_nt_masked": deepgemm_masked_bf16,
    "m_grouped_fp8_gemm_nt_masked": deepgemm_masked_fp8,
    "persistent_masked_m_silu_mul_quant": vllm_masked_activate_and_quantize,
    "per_token_group_quant_fp8": vllm_quantize,
    "silu_mul_per_token_group_quant_fp8_colmajor": vllm_activate_and_quantize,
    "ep_gather": vllm_gather,
    "moe_align_block_size": vllm_align,
    "apply_moe_activation": vllm_silu_and_mul,
    "matmul_ogs": matmul_ogs,
    "wrap_torch_tensor": lambda data, **_: SimpleNamespace(data=data, shape=data.shape),
    "convert_layout": lambda tensor, *_, **__: tensor,
    "RoutingData": lambda _, counts, experts, top_k, tiles: SimpleNamespace(counts=counts, top_k=top_k),
    "FusedActivation": lambda specs, constants, _: constants,
    **dict.fromkeys(("GatherIndx", "ScatterIndx", "PrecisionConfig"), SimpleNamespace),
    "humming_forward": humming_forward,
    **dict.fromkeys(("HummingWeightSchema", "prepare_layer_config"), SimpleNamespace),
    "transform_humming_tensors": lambda config, tensors: tensors,
    "get_stream_k_locks_numel": lambda: 1,
    "get_heuristics_config": lambda *_, **__: {"block_shape": (HUMMING_BLOCK, 128, 128)},
}
