"""Layers with opt-in features, in 16-bit torch as frameworks write them."""

import torch
from torch.nn import functional

import moecheck

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def linear(tensors, name, rows):
    bias = tensors.get(f"{name}_bias")
    return functional.linear(rows, tensors[name], None if bias is None else bias.to(rows.dtype))


def swiglu(z):
    gate, up = z.float().chunk(2, dim=-1)
    return functional.silu(gate) * up


def undeclared(tensors, params):
    if params["ep_size"] > 1 or params["unsummed"]:
        raise NotImplementedError("only whole, summed layers")
    x = tensors["x"]
    v = linear(tensors, "latent_down", x) if "latent" in params else x
    total = torch.zeros_like(v, dtype=torch.float32)
    for expert, (w13, w2) in enumerate(zip(tensors["w13"], tensors["w2"], strict=True)):
        token, slot = torch.where(tensors["topk_ids"] == expert)
        weight = tensors["topk_weights"][token, slot, None]
        h = swiglu(v[token] @ w13.T)
        if params["weight_on"] == "act":
            h, weight = h * weight, 1
        total.index_add_(0, token, weight * (h.to(x.dtype) @ w2.T).float())
    out = total.to(x.dtype) * params.get("routed_scale", 1)
    if "latent_norm" in tensors:
        out = functional.rms_norm(out, out.shape[1:], tensors["latent_norm"], params["latent_eps"])
    if "latent" in params:
        out = linear(tensors, "latent_up", out)
    if "shared_w13" in tensors:
        out = out + swiglu(x @ tensors["shared_w13"].T).to(x.dtype) @ tensors["shared_w2"].T
    return out


features = ["latent", "routed_scale", "weight_on_act"]
layer = moecheck.backend(device=DEVICE, graphs=False, features=features)(undeclared)


@moecheck.backend(features=["latent"], requires=["transformers"])
def nemotron_h(tensors, params):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHConfig, NemotronHMoE

    config = NemotronHConfig(
        hidden_size=params["hidden"],
        moe_latent_size=params["latent"],
        moe_intermediate_size=params["intermediate"],
        moe_shared_expert_intermediate_size=len(tensors["shared_w13"]),
        n_routed_experts=params["experts"],
    )
    block = NemotronHMoE(config).bfloat16()
    names = {
        "experts.up_proj": "w13",
        "experts.down_proj": "w2",
        "shared_experts.up_proj.weight": "shared_w13",
        "shared_experts.down_proj.weight": "shared_w2",
        "fc1_latent_proj.weight": "latent_down",
        "fc2_latent_proj.weight": "latent_up",
    }
    block.load_state_dict({theirs: tensors[ours] for theirs, ours in names.items()}, strict=False)
    block.gate.forward = lambda _: (None, tensors["topk_weights"], tensors["topk_ids"].long())
    with torch.no_grad():
        return block(tensors["x"])
