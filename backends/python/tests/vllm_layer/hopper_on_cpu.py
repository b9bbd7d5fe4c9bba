"""Makes the real vLLM and Humming believe in an H100, and keep their tensors on the CPU.

Their Python runs unchanged: oracles, loaders and heuristics. The native steps of loading have stand-ins, and
those that only reorder weights leave them as they are. Only what torch_kernels.py has can be called.
"""

import contextlib
import os
import sys
import types

import torch
import torch_kernels

NAME = "NVIDIA H100 80GB HBM3"
_PROCESSORS = 132
_EMPTY_MODULES = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
# These are only named in annotations, or called to launch a kernel.
_UNUSED_MODULES = (
    "llguidance",
    "xgrammar",
    "cuda",
    "cuda.bindings",
    "cuda.bindings.driver",
    "humming.ops.bench",
)
_ABILITIES = {
    "cutlass_scaled_mm_supports_fp8": True,
    "cutlass_scaled_mm_supports_block_fp8": True,
    "cutlass_group_gemm_supported": True,
    "cutlass_scaled_mm_supports_fp4": False,
    "mxfp4_experts_quant_supported": False,
}


class _AnyClasses(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return sys.modules.get(f"{self.__name__}.{name}") or type(name, (), {})


def install():
    os.environ |= {"TORCHDYNAMO_DISABLE": "1", "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1"}
    sys.modules |= {name: types.ModuleType(name) for name in _EMPTY_MODULES}
    sys.modules |= {name: _AnyClasses(name) for name in _UNUSED_MODULES}
    _platform()
    _native_ops()
    _cutlass_w4a8()
    _deep_gemm()
    _humming()
    torch_kernels.install()


def _native_ops():
    import vllm._custom_ops  # noqa: F401 (it would take the stand-ins for registered ops)

    def static_scaled_fp8_quant(out, values, scale, group_shape=None):
        out.copy_((values.float() * scale.reciprocal()).clamp(-448, 448))

    def gptq_marlin_repack(weight, size_k, size_n, *others):
        return weight.reshape(size_k // 16, -1)

    for name, answer in _ABILITIES.items():
        setattr(torch.ops._C, name, lambda capability, answer=answer: answer)
    torch.ops._C.static_scaled_fp8_quant = static_scaled_fp8_quant
    torch.ops._C.gptq_marlin_repack = gptq_marlin_repack
    torch.ops._moe_C.moe_permute_unpermute_supported = lambda: True


def _cutlass_w4a8():
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import quant_utils

    # These two assert that their tensors are on a GPU.
    quant_utils.convert_packed_uint4b8_to_signed_int4_inplace = lambda weight: weight
    quant_utils.convert_bf16_scales_to_fp8 = lambda quantize, scales: (scales, scales[..., :1].float())
    _custom_ops.cutlass_encode_and_reorder_int4b_grouped = lambda weight: (weight, torch.zeros(len(weight)))
    _custom_ops.cutlass_pack_scale_fp8 = lambda scales: scales
    torch.accelerator.synchronize = lambda: None


def _platform():
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class HopperOnCpu(CudaPlatformBase):
        device_type = "cpu"
        dispatch_key = "CPU"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: NAME)
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
        num_compute_units = classmethod(lambda cls, device_id=0: _PROCESSORS)
        is_integrated_gpu = classmethod(lambda cls, device_id=0: False)
        is_pin_memory_available = classmethod(lambda cls: False)
        is_arch_support_pdl = classmethod(lambda cls: False)

    vllm.platforms.current_platform = HopperOnCpu()
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.empty_cache = lambda: None


def _deep_gemm():
    from importlib.machinery import ModuleSpec

    from vllm.utils import deep_gemm as wrapper

    library = sys.modules["deep_gemm"] = types.ModuleType("deep_gemm")
    library.__spec__ = ModuleSpec("deep_gemm", None)
    library.fp8_gemm_nt = NotImplemented
    library.get_mk_alignment_for_contiguous_layout = lambda: 128
    library.transform_sf_into_required_layout = lambda sf, **others: sf
    wrapper._deep_gemm_nvcc_path = lambda: "nvcc"
    wrapper._nvcc_version = lambda path: (13, 0)


def _humming():
    os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"  # or its import starts compilers
    import humming.device
    import humming.transform
    import humming.tune

    humming.device.DeviceInfo._instances[0] = device = humming.device.current_device
    device._value = types.SimpleNamespace(
        index=0,
        name=NAME,
        is_ppu=False,
        sm_major=9,
        sm_minor=0,
        sm_version=90,
        sm_count=_PROCESSORS,
        l2_cache_size=50 << 20,
        max_registers_per_sm=1 << 16,
        max_threads_per_sm=2048,
        max_smem_size=227 << 10,
        memory_bandwidth_gbps=3352,
        tensorcore_tops={"float16": 989, "bfloat16": 989, "float8e4m3": 1979, "int8": 1979},
    )
    humming.device.DeviceInfo.__new__ = lambda cls, index=None: device
    humming.tune.get_device_index = lambda device=None: 0
    torch.cuda.device = contextlib.nullcontext
    humming.transform.transform_humming_zero_point = lambda zero_point, *args, **others: zero_point
    humming.ops.process_mxfp4_w4a8_weight = lambda inputs, *args, **others: inputs
    humming.ops.repack_weight = lambda inputs, **others: inputs
    humming.ops.convert_weight = lambda inputs, *formats, check_only=False, **others: (
        torch.tensor(False) if check_only else inputs
    )
