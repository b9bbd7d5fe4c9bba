"""SGLang's Triton `fused_experts`, behind its own routers."""

from moecheck._declaration import Params, Tensors, backend
from moecheck.adapters import _sglang
from moecheck.adapters._options import GPT_OSS, activation_of, require
from moecheck.adapters._routes import router_of, routes_of
from moecheck.adapters._triton import for_triton, require_triton
from moecheck.adapters._weights import FP8_SCHEMES, block_shape_of

_ACTIVATIONS = (
    *("silu", "silu+limit", GPT_OSS, "silu_step", "situ", "gelu", "gelu_tanh"),
    *("ungated silu", "ungated gelu", "ungated relu2"),
)


def _accept(tensors: Tensors, params: Params) -> None:
    require_triton(tensors, params, _ACTIVATIONS, "unsummed")
    require(activation_of(params) != "silu+limit" or params["limit"] == 10, "its swiglu_limit must be 10")
    require(params["intermediate"] % 8 == 0, "its activation kernels take whole vectors of 8")
    if "routing" in params:
        router_of(tensors, params)


@backend(
    name="sglang",
    requires=["sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"],
    device="cuda",
    accept=_accept,
    prepare=for_triton,
    stages=["topk_ids", "topk_weights"],
)
def moe(tensors: Tensors, params: Params) -> Tensors:
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts

    _sglang.enter_context()
    scheme = params["scheme"]
    routes = routes_of(tensors, params, _sglang.select).on_this_rank(tensors)
    # It looks for the id -1 only if it is not told that every expert is local.
    filtered = {"num_experts": None} if routes.has_gaps else {}
    out = fused_experts(
        tensors["x"],
        tensors["w13"],
        tensors["w2"],
        _sglang.topk_output(routes),
        _sglang.runner_config(tensors, params, **filtered),
        b1=tensors.get("b13"),
        b2=tensors.get("b2"),
        use_fp8_w8a8=scheme in FP8_SCHEMES,
        use_int8_w8a8=scheme == "int8",
        use_int4_w4a16=scheme == "int4_a16",
        per_channel_quant=scheme in ("fp8_channel", "int8"),
        w1_scale=tensors.get("w13_scale"),
        w2_scale=tensors.get("w2_scale"),
        w1_zp=tensors.get("w13_zero"),
        w2_zp=tensors.get("w2_zero"),
        a1_scale=tensors.get("x_scale"),
        a2_scale=tensors.get("act_scale"),
        block_shape=block_shape_of(params),
    )
    return {"out": out, **routes.stages}
