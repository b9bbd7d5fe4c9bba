"""Small layers as a kernel gets them, with random codes."""

import torch

from moecheck.adapters._unfused import quantize_groups
from moecheck.tensors import dequantized, formats_of

T, E, K, H, W = 5, 8, 2, 256, 128  # W is the intermediate size
SOFTMAX = {
    "score": "softmax",
    "post": "sum",
    "scale": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "group_score": "top2",
    "mask": "-inf",
    **dict.fromkeys(("logits_dtype", "score_dtype", "bias_dtype", "weight_dtype"), "f32"),
}
DEEPSEEK = {**SOFTMAX, "score": "sigmoid", "scale": 2.5, "n_group": 4, "topk_group": 2}
GPT_OSS = {"alpha": 1.702, "beta": 1.0, "limit": 7.0}
INPUTS = ("x", "topk_ids", "topk_weights", "logits", "x_q", "x_q_scale", "counts", "row_experts")


def _codes(*shape, high=120):
    return torch.randint(high, shape, dtype=torch.uint8)


def _matrices(scheme, name, experts, rows, cols, group):
    if scheme == "bf16":
        return {name: (torch.randn(experts, rows, cols) / cols**0.5).bfloat16()}
    form = formats_of(scheme).weights
    codes = _codes(experts, rows, cols // 2 if "4" in form else cols)
    scales = {
        "fp8_tensor": torch.rand(experts),
        "fp8_channel": torch.rand(experts, rows),
        "int8": torch.rand(experts, rows),
        "fp8_block": torch.rand(experts, rows // (group or 128), cols // (group or 128)),
        "nvfp4": _codes(experts, rows, cols // 16),
        **dict.fromkeys(("int4", "int8_group"), torch.rand(experts, rows, cols // (group or 32)).bfloat16()),
    }
    return {
        name: codes.view(torch.int8) if "int8" in form else codes,
        f"{name}_scale": scales.get(form, _codes(experts, rows, cols // 32)),
        **({f"{name}_scale2": torch.rand(experts)} if form == "nvfp4" else {}),
        **({f"{name}_zero": _codes(experts, rows, cols // 32, high=16)} if scheme == "int4_a16" else {}),
    }


def layer(scheme, *, static=False, bias=False, second_rank=False, **options):
    torch.manual_seed(0)
    params = {"op": "moe_layer", "scheme": scheme, "dtype": "bf16", "experts": E, "top_k": K, "hidden": H}
    params |= {"intermediate": W, "activation": "silu", "gated": True, "alpha": 1.0, "beta": 0.0}
    params |= {"weight_on": "output", "unsummed": False, **options}
    width, group = params["intermediate"], params.get("group_size")
    held, rows = E // 2 if second_rank else E, width * (1 + params["gated"])
    tensors = _matrices(scheme, "w13", held, rows, H, group) | _matrices(scheme, "w2", held, H, width, group)
    if params.get("shared_fused"):
        tensors |= {f"shared_{name}": tensor[1].clone() for name, tensor in tensors.items()}
    if scheme == "int4_a16":
        params["group_size"] = 32
    if static or scheme == "nvfp4":
        tensors |= {"x_scale": torch.tensor([0.25]), "act_scale": torch.tensor([8.0])}
    if bias:
        tensors |= {"b13": torch.randn(held, rows).bfloat16().float(), "b2": torch.ones(held, H)}
    if second_rank:
        params |= {"ep_size": 2, "ep_rank": 1}
        tensors["expert_map"] = (torch.arange(E, dtype=torch.int32) - held).clamp(min=-1)
    if "routing" not in params:
        tensors |= {"topk_ids": torch.randint(E, (T, K)), "topk_weights": torch.rand(T, K)}
    else:
        tensors["logits"] = torch.randn(T, E)
        tensors |= {"bias": torch.randn(E)} if params["routing"] is DEEPSEEK else {}
    return {**tensors, "x": torch.randn(T, H).bfloat16()}, params


def grouped(case, rows, scale_layout=None):
    """A layer's first routes as the op `experts`, with NaN for padding; and each token's row."""
    tensors, params = case
    ids, height = tensors["topk_ids"][:, 0], T if rows == "masked" else 128
    hits = ids[:, None] == torch.arange(E)
    blocks = torch.arange(E) if rows == "masked" else hits.any(dim=0).cumsum(0) - 1
    places = blocks[ids] * height + hits.cumsum(0)[torch.arange(T), ids] - 1
    x = torch.full((E * height, H), torch.nan).bfloat16().index_put((places,), tensors["x"])
    inputs = {"counts": hits.sum(dim=0).int()}
    if rows == "masked":
        x = x.view(E, height, H)
    else:
        inputs["row_experts"] = torch.full((len(x),), -1).index_put((places,), ids).int()
    params = {key: value for key, value in params.items() if key not in ("top_k", "weight_on", "unsummed")}
    params |= {"op": "experts", "rows": rows, "alignment": height, "expected_rows": 0}
    if scale_layout is None:
        inputs["x"] = x
    else:
        codes, scales = quantize_groups(x)
        scales = scales.mT.contiguous() if scale_layout == "columns" else scales
        inputs |= {"x_q": codes.view(torch.uint8), "x_q_scale": scales}
        params |= {"quantized_x": True, "scale_layout": scale_layout}
    return ({key: value for key, value in tensors.items() if key not in INPUTS} | inputs, params), places


def plain_first_routes(tensors, params):
    first = {"topk_ids": tensors["topk_ids"][:, :1], "topk_weights": torch.ones(T, 1)}
    return plain_layer(tensors | first, params)


def plain_layer(tensors, params):
    """One route at a time, in float32, with activations that are not quantized."""
    out, limit = torch.zeros(T, H), params.get("limit", torch.inf)

    def through(x, expert):
        w13, w2 = (dequantized(tensors, params, name, expert) for name in ("w13", "w2"))
        b13, b2 = (tensors[name][expert] if name in tensors else 0 for name in ("b13", "b2"))
        gate, up = (w13 @ x.float() + b13).chunk(2)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return w2 @ (gate * torch.sigmoid(params["alpha"] * gate) * (up + params["beta"])) + b2

    local = tensors.get("expert_map", torch.arange(E))
    for token, slot in ((tensors["topk_ids"] >= 0) & (local[tensors["topk_ids"]] >= 0)).nonzero():
        expert = int(local[tensors["topk_ids"][token, slot]])
        out[token] += tensors["topk_weights"][token, slot] * through(tensors["x"][token], expert)
    if params.get("shared_fused"):  # `layer` makes it a copy of expert 1
        for token in range(params.get("ep_rank", 0), T, params.get("ep_size", 1)):
            out[token] += through(tensors["x"][token], 1)
    return out
