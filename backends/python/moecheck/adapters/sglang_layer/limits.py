"""What a runner cannot do, where SGLang builds the layer all the same and leaves the error to native code.

A runner that is not named here has no such limits, so a new one is checked in full.
"""

import importlib.util

import torch

from moecheck._formats import INTEGER_GROUPS
from moecheck.adapters._options import require
from moecheck.adapters.sglang_layer.spec import Spec

# By the start of a runner's name.
_PACKAGES = {
    "flashinfer": "flashinfer",
    "experimental_sgl_trtllm": "flashinfer",
    "aiter": "aiter",
    "deep_gemm": "deep_gemm",
    "humming": "humming",
    "hpc_ops": "hpc",
}
_FOR_SM100 = ("flashinfer_trtllm", "experimental_sgl_trtllm")
_TRTLLM_SCHEMES = ("bf16", "fp8_tensor", "fp8_block", "mxfp8", "nvfp4", "int4_a16")
_GROUPS = (32, 64, 128)  # that Marlin is built for, and that suit Triton's tiles and its FP8 quantizer


def is_w4afp8(runner: str) -> bool:
    """These methods have no runner, and call a CUTLASS kernel themselves."""
    return runner in ("W4AFp8MoEMethod", "CompressedTensorsW4AFP8MoE")


def require_runnable(spec: Spec, runner: str, method: str) -> None:
    for start, package in _PACKAGES.items():
        require(
            not runner.startswith(start) or importlib.util.find_spec(package), f"{runner} needs {package}"
        )
    if runner.startswith(_FOR_SM100):
        require(torch.cuda.get_device_capability()[0] == 10, f"{runner} needs SM100")
        has_kernel = spec.scheme in _TRTLLM_SCHEMES and (spec.scheme != "fp8_tensor" or spec.static_scales)
        require(has_kernel and spec.dtype == torch.bfloat16, f"{runner} has no kernel for these types")
    if runner == "deep_gemm":
        require(spec.dtype == torch.bfloat16, "DeepGEMM's results are bf16")
        takes = spec.scheme not in ("fp8_tensor", "mxfp4_a8", "mxfp4_a16")
        require(takes, f"deep_gemm quantizes activations in groups of 128, which is not {spec.scheme}")
        has_fp4 = torch.cuda.get_device_capability()[0] >= 10
        require(has_fp4 or spec.formats.weights != "mxfp4", "DeepGEMM's FP4 kernels need Blackwell")
    if is_w4afp8(runner):
        require(spec.dtype == torch.bfloat16, f"{runner}'s GEMMs write bf16")
        require(spec.scheme != "int4_a8", f"{runner} has one scale for all tokens, which is int4_fp8_tensor")
    if runner == "triton" and method == "Mxfp4MoEMethod":
        require(spec.dtype == torch.bfloat16, "its loader dequantizes MXFP4 to bf16")
    require(runner in ("triton", "marlin") or not spec.unsummed, f"{runner} leaves unsummed rows unweighted")
    groups = _group_sizes(spec, runner)
    require(groups is None or spec.group_size in groups, f"{runner} has no groups of {spec.group_size}")
    for name, multiple in zip(("hidden", "intermediate"), _multiples(spec, runner, method), strict=True):
        require(getattr(spec, name) % multiple == 0, f"{runner} needs {name} to be a multiple of {multiple}")


def _group_sizes(spec: Spec, runner: str) -> tuple[int, ...] | None:
    """Returns the group sizes that the runner takes, or None if there is no limit."""
    if spec.formats.weights in INTEGER_GROUPS:
        return _GROUPS if runner == "marlin" else None
    if spec.formats.activations != "fp8_block":
        return None
    if runner == "triton":
        return _GROUPS
    return (128,) if runner.startswith(("deep_gemm", "cutlass", *_FOR_SM100)) else None


def _multiples(spec: Spec, runner: str, method: str) -> tuple[int, int]:
    if runner == "triton":
        return 1, 8  # its activation kernels take whole vectors
    if runner in ("deep_gemm", "cutlass"):
        depth = 64 if spec.scheme == "bf16" else 128
        return depth, 256 if (runner, spec.activation) == ("deep_gemm", "situ") else depth
    if is_w4afp8(runner):
        return 128, 128
    if runner == "marlin" and not method.startswith("Mxfp4"):  # which pad
        return 128, 64
    if runner.startswith(_FOR_SM100):
        return 256 if spec.scheme == "nvfp4" else 128, 1
    return 1, 1
