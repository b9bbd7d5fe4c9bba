"""FlashInfer's CUTLASS kernels, with their fused finalize and without."""

import functools

import torch

from moecheck._declaration import Params, Tensors, backend
from moecheck._reports import ran
from moecheck.adapters import _flashinfer
from moecheck.adapters._options import require, require_layer
from moecheck.adapters._routes import routes_of
from moecheck.adapters._weights import as_loaded, first_local_expert

_BLACKWELL_SCHEMES = ("mxfp8", "mxfp4_a8", "nvfp4")
_SCHEMES = ("bf16", "fp16", "fp8_tensor", "fp8_block", *_BLACKWELL_SCHEMES)
_OPTIONS = ("dtype=fp16", "scales=static", "expert_bias", "ep")
_ARCHS = (89, 90, 100, 103, 107, 110, 120, 121)
_autotuning = _flashinfer.Autotuning()


def _arch() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def _tactics(_: Tensors, params: Params) -> list[str]:
    """Block FP8 goes to DeepGEMM, and Ada has no TMA: neither has a fused finalize."""
    can_fuse = params.get("scheme") != "fp8_block" and _arch() >= 90
    return ["fused", "unfused", "auto"] if can_fuse else ["unfused", "auto"]


def _accept(tensors: Tensors, params: Params) -> None:
    entry, activations = "cutlass_fused_moe", _flashinfer.ACTIVATIONS
    require_layer(entry, tensors, params, schemes=_SCHEMES, activations=activations, options=_OPTIONS)
    require(_arch() in _ARCHS, f"{entry} has no kernels for sm_{_arch()}")
    require(
        params["tactic"] in _tactics(tensors, params), f"it has no tactic {params['tactic']} for this case"
    )
    scheme, major = params["scheme"], _arch() // 10
    require(scheme != "fp8_tensor" or "x_scale" in tensors, "per-tensor FP8 needs scales=static")
    require(
        scheme != "fp8_block" or (major, params["dtype"]) == (9, "bf16"), "block FP8 needs Hopper and bf16"
    )
    require(scheme not in _BLACKWELL_SCHEMES or major >= 10, f"{scheme} needs compute capability 10")
    multiple = 16 if scheme in ("bf16", "fp16", "fp8_tensor") else 128
    fits = params["hidden"] % multiple == params["intermediate"] % multiple == 0
    require(fits, f"{scheme} needs sizes that are multiples of {multiple}")
    require(params["experts"] % params.get("ep_size", 1) == 0, "its ranks hold equally many experts")


def _quant_scales(weights: Tensors, params: Params) -> list[torch.Tensor]:
    from flashinfer import block_scale_interleave

    scheme = params["scheme"]
    first, _, second = _flashinfer.accumulator_scales(weights, params)
    if scheme in ("bf16", "fp16"):
        return []
    if scheme == "fp8_tensor":
        return [first, weights["act_scale"][0].reciprocal(), second, weights["x_scale"][0]]
    scales = [weights["w13_scale"], weights["w2_scale"]]
    if scheme == "fp8_block":
        return scales
    w13, w2 = (block_scale_interleave(scale).reshape(scale.shape).view(torch.int32) for scale in scales)
    if scheme == "nvfp4":
        return [
            weights["x_scale"][0].reciprocal(),
            w13,
            first,
            weights["act_scale"][0].reciprocal(),
            w2,
            second,
        ]
    return [w13, first, w2, second]


def _prepare(weights: Tensors, params: Params) -> Tensors:
    _flashinfer.watch_compilers()
    in_order = first_local_expert(weights) == params.get("ep_rank", 0) * len(weights["w2"])
    require(in_order, "its ranks hold their experts in order")
    ready = as_loaded(_flashinfer.up_first(weights, params), params)
    packed = params["scheme"] in ("mxfp4_a8", "nvfp4")
    prefix = "situ" if params["activation"] == "situ" else "swiglu"
    keys = {"situ_alpha": "situ_beta", "situ_beta": "situ_linear_beta"}
    constants = {f"{prefix}_{k}": v for k, v in _flashinfer.activation_constants(weights, params).items()}
    arguments = {
        "fc1_expert_weights": ready["w13"].view(torch.int64) if packed else ready["w13"],
        "fc2_expert_weights": ready["w2"].view(torch.int64) if packed else ready["w2"],
        "quant_scales": _quant_scales(ready, params),
        **{keys.get(key, key): value for key, value in constants.items()},
    }
    if "b13" in ready:
        dtype = torch.float16 if params["dtype"] == "fp16" else torch.bfloat16
        biases = {"fc1_expert_biases": ready["b13"], "fc2_expert_biases": ready["b2"]}
        exact = all(torch.equal(bias.to(dtype).float(), bias) for bias in biases.values())
        require(exact, "its biases have the layer's dtype, which cannot hold these")
        arguments.update({key: bias.to(dtype) for key, bias in biases.items()})
    return {"arguments": arguments, "x_scale": weights.get("x_scale")}


@functools.cache
def _fused_profile(x: torch.dtype, weights: torch.dtype, out: torch.dtype, is_mx: bool) -> int:
    """The index of a GEMM2 configuration with a fused finalize. Allowing them only adds them to its list.

    Without them the list is n configurations, those with A and B swapped, and a few for Ampere. With them,
    the fused ones come after the first n. It tells only how long the lists are.
    """
    from flashinfer.fused_moe.core import get_cutlass_fused_moe_module
    from flashinfer.tllm_enums import ActivationType

    def counts(*, fused: bool) -> tuple[int, int]:
        runner = (
            get_cutlass_fused_moe_module(str(_arch()))
            .MoERunner(
                x_dtype=x,
                weight_dtype=weights,
                output_dtype=out,
                use_mxfp8_act_scaling=is_mx,
                use_fused_finalize=fused,
                activation_type=ActivationType.Swiglu,
                **dict.fromkeys(("top_k", "tp_size", "ep_size", "cluster_size"), 1),
                **dict.fromkeys(("tp_rank", "ep_rank", "cluster_rank"), 0),
                **dict.fromkeys(
                    ("enable_alltoall", "min_latency_mode", "enable_pdl", "use_packed_weights"), False
                ),
                **dict.fromkeys(
                    ("use_deepseek_fp8_block_scale", "use_w4_group_scaling", "use_wfp4afp8_humming"), False
                ),
            )
            .fused_moe_runner
        )
        return runner.get_gemm1_tactic_count(), runner.get_gemm2_tactic_count()

    (first, plain), (_, with_fused) = counts(fused=False), counts(fused=True)
    require(with_fused > plain, "it has no fused finalize for these formats")
    return first + plain // 2


@backend(
    name="flashinfer-cutlass",
    requires=["flashinfer.fused_moe"],
    device="cuda",
    accept=_accept,
    prepare=_prepare,
    tactics=_tactics,
    profile=lambda _, params: "flashinfer-cutlass" + ("-unfused" if params["tactic"] == "unfused" else ""),
    stages=[],
)
def moe(tensors: Tensors, params: Params) -> torch.Tensor:
    from flashinfer.fused_moe import cutlass_fused_moe

    scheme, routes = params["scheme"], routes_of(tensors, params)
    quantizes_itself = scheme in ("fp8_block", "nvfp4")
    x, scales = (tensors["x"], None) if quantizes_itself else _flashinfer.quantized_input(tensors, params)
    tactic, out_dtype, is_mx = params["tactic"], tensors["x"].dtype, scheme in ("mxfp8", "mxfp4_a8")
    profile_ids = None if tactic == "auto" else [-1, -1]
    if tactic == "fused":
        weights = tensors["arguments"]["fc1_expert_weights"]
        profile_ids = [-1, _fused_profile(x.dtype, weights.dtype, out_dtype, is_mx)]
    call = functools.partial(
        cutlass_fused_moe,
        x,
        routes.ids.int(),
        routes.weights,
        **tensors["arguments"],
        output_dtype=out_dtype,
        input_sf=scales,
        swizzled_input_sf=scales is None,
        **{key: params[key] for key in ("tp_size", "tp_rank", "ep_size", "ep_rank") if key in params},
        use_deepseek_fp8_block_scale=scheme == "fp8_block",
        use_mxfp8_act_scaling=is_mx,
        activation_type=_flashinfer.activation_type(params),
        use_fused_finalize=tactic != "unfused",
        profile_ids=profile_ids,
        **_autotuning.arguments(tensors, params),
    )
    ran("cutlass_fused_moe", None if profile_ids is None else f"profile_ids={profile_ids}")
    return _autotuning.run(call, tensors, params)
