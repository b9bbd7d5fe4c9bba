"""The kernels of vLLM's 16-bit Triton experts and its softmax router, in torch. The classes stay vLLM's."""

import torch


def install():
    from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe, triton_moe
    from vllm.model_executor.layers.fused_moe.router import zero_expert_router

    triton_moe._prepare_expert_assignment = _assign
    triton_moe.invoke_fused_moe_triton_kernel = _gemm
    zero_expert_router.zero_experts_compute_triton = _zero_experts
    fused_batched_moe.invoke_moe_batched_triton_kernel = _batched_gemm
    fused_batched_moe._is_capturing_or_compiling = lambda: False
    for module in (triton_moe, fused_batched_moe):
        module.tl = torch  # for the names of dtypes
    torch.ops._C.silu_and_mul = _silu_and_mul
    torch.ops._C.masked_moe_activation = _masked_silu_and_mul
    torch.ops._moe_C.moe_sum = _sum
    torch.ops._moe_C.topk_softmax = _topk_softmax


def _local(ids, expert_map):
    return ids if expert_map is None else expert_map[ids.long()]


def _assign(ids, config, tokens, top_k, experts, expert_map, **others):
    return None, _local(ids, expert_map).flatten(), None


def _gemm(a, b, c, a_scale, b_scale, weights, order, experts, padded, is_weighted, top_k, config, **others):
    rows, bias = c.flatten(0, 1), others["B_bias"]
    for expert in range(len(b)):
        routes = (experts == expert).nonzero().flatten()
        y = a[routes // top_k].float() @ b[expert].float().T + (0 if bias is None else bias[expert])
        rows[routes] = (y * weights.flatten()[routes, None] if is_weighted else y).to(c.dtype)


def _batched_gemm(**arguments):
    a, b, c = (arguments[name] for name in "ABC")
    for expert, count in enumerate(arguments["expert_num_tokens"].tolist()):
        c[expert, :count] = a[expert, :count].float() @ b[expert].float().T


def _silu_and_mul(out, z):
    gate, up = z.float().chunk(2, dim=-1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _masked_silu_and_mul(out, z, counts, name, *constants):
    assert name == "silu"
    for expert, count in enumerate(counts.tolist()):
        _silu_and_mul(out[expert, :count], z[expert, :count])


def _sum(by_route, out, ids, expert_map):
    if expert_map is not None:
        by_route = torch.where(_local(ids, expert_map)[..., None] < 0, 0, by_route)
    out.copy_(by_route.float().sum(dim=1))


def _zero_experts(expert_indices, expert_scales, num_experts, zero_expert_type, hidden_states):
    assert zero_expert_type == "identity"
    weights = torch.where(expert_indices < num_experts, 0, expert_scales)
    return (weights[..., None] * hidden_states[:, None]).sum(dim=1).to(hidden_states.dtype)


def _topk_softmax(weights, ids, indices, logits, renormalize, bias, is_padding):
    scores = logits.float().softmax(dim=1)
    chosen = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    kept = scores.gather(1, chosen)
    weights.copy_(kept / kept.sum(dim=1, keepdim=True) if renormalize else kept)
    ids.copy_(chosen)
