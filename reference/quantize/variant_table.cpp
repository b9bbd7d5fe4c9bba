#include <array>
#include <limits>

#include "reference/quantize/variant.h"

namespace moecheck {
namespace {

using enum QuantizerFamily;
using Fields = QuantizerFields;
using Formula = ScaleFormula;

constexpr bool kLegal = true;
constexpr bool kNotShipped = false;  // for activations, by a kernel
constexpr ApplyScale kReciprocal = ApplyScale::Reciprocal;

constexpr Fields kStatic{.formula = Formula::Given, .apply = kReciprocal, .nan = NanRule::Max};
constexpr Fields kOneIfZero{.zero_scale = ZeroScale::One};
constexpr Fields kVllmNative{.scale_floor_divisor = 512, .apply = kReciprocal, .nan = NanRule::Max};
constexpr Fields kVllmGroup{.amax_floor = 1e-10F, .nan = NanRule::Min};
constexpr Fields kRceil{.pow2 = PowerOfTwo::Up};
constexpr Fields kMxNearest{.formula = Formula::Binade, .pow2 = PowerOfTwo::Nearest};
constexpr Fields kNvfp4Reference{.formula = Formula::Multiply,
                                 .zero_scale = ZeroScale::Zero,
                                 .apply = kReciprocal,
                                 .negative_zero = NegativeZero::Drop};
constexpr Fields kVllmTriton{
    .amax_floor = 1e-10F, .apply = ApplyScale::Ratio, .rounding = Rounding::NearestAway};
constexpr Fields kTruncate{.zero_scale = ZeroScale::One, .rounding = Rounding::TowardZero};

constexpr auto kVariants = std::to_array<QuantizerVariant>({
    {"static", Fp8Static, kLegal, kStatic, "vLLM and SGLang scaled_fp8_quant", 224},
    {"fp8_static", Fp8Static, kLegal, kStatic, "the same as static", 224},
    {"static_full_range", Fp8Static, kLegal, kStatic, "static with AITER's range for e4m3fnuz"},

    {"vllm_tensor",
     Fp8Tensor,
     kLegal,
     {.apply = kReciprocal, .nan = NanRule::Max},
     "vLLM and SGLang scaled_fp8_quant with no scale",
     224},
    {"vllm_native_tensor", Fp8Tensor, kLegal, kVllmNative, "vLLM QuantFP8.forward_native", 224},
    {"aiter_tensor", Fp8Tensor, kLegal, kOneIfZero,
     "AITER per_tensor_quant, which uses the whole range of e4m3fnuz"},
    {"fp8_tensor_amax",
     Fp8Tensor,
     kNotShipped,
     {.formula = Formula::Inverse,
      .zero_scale = ZeroScale::One,
      .apply = ApplyScale::Inverse,
      .product = &kBf16},
     "FlashInfer's test reference"},

    {"vllm_token",
     Fp8Row,
     kLegal,
     {.scale_floor_divisor = 512, .nan = NanRule::Max},
     "vLLM's per-token kernel",
     224},
    {"vllm_native_token", Fp8Row, kLegal, kVllmNative, "vLLM QuantFP8.forward_native, and its older kernel",
     224},
    {"aiter_ref_token", Fp8Row, kLegal, kOneIfZero, "AITER pertoken_quant"},
    {"fp8_token", Fp8Row, kLegal, kOneIfZero, "the same as aiter_ref_token"},

    {"vllm_group", Fp8Group, kLegal, kVllmGroup, "vLLM per_token_group_quant_fp8"},
    {"vllm_group_ue8m0",
     Fp8Group,
     kLegal,
     {.amax_floor = 1e-10F, .scale_floor = 1e-10F, .pow2 = PowerOfTwo::Up, .nan = NanRule::Min},
     "its CUDA kernel with use_ue8m0"},
    {"sglang_group_column", Fp8Group, kLegal, kVllmGroup, "SGLang's Triton kernel for column-major scales",
     224},
    {"sglang_group_triton",
     Fp8Group,
     kLegal,
     {.amax_floor = 1e-10F, .apply = kReciprocal, .nan = NanRule::Min},
     "SGLang's Triton kernel for row-major scales",
     224},
    {"sglang_group_v2",
     Fp8Group,
     kLegal,
     {.amax_floor = 1e-10F, .formula = Formula::Multiply, .apply = ApplyScale::Ratio, .nan = NanRule::Min},
     "SGLang's CUDA v2 kernel",
     224},
    {"sglang_group_v2_ue8m0",
     Fp8Group,
     kLegal,
     {.amax_floor = 1e-10F,
      .formula = Formula::Multiply,
      .pow2 = PowerOfTwo::Up,
      .apply = kReciprocal,
      .nan = NanRule::Min},
     "the same with scale_ue8m0",
     224},
    {"aiter_group",
     Fp8Group,
     kLegal,
     {.amax_floor = 1e-10F, .formula = Formula::Multiply, .apply = kReciprocal},
     "AITER's HIP group kernel"},
    {"trtllm_group",
     Fp8Group,
     kLegal,
     {.scale_floor = std::numeric_limits<float>::min()},
     "FlashInfer TRT-LLM's block FP8 activation kernel"},
    {"fp8_group128", Fp8Group, kLegal, kOneIfZero, "AITER pertoken_quant on groups"},
    {"deepep",
     Fp8Group,
     kLegal,
     {.amax_floor = 1e-4F, .formula = Formula::Multiply, .apply = ApplyScale::Ratio},
     "DeepEP's low-latency dispatch"},

    {"deepgemm",
     Fp8Block,
     kLegal,
     {.amax_floor = 1e-4F, .apply = kReciprocal},
     "DeepGEMM per_block_cast_to_fp8 and per_token_cast_to_fp8, and its Mega MoE"},
    {"deepgemm_ue8m0",
     Fp8Block,
     kLegal,
     {.amax_floor = 1e-4F, .pow2 = PowerOfTwo::Up, .apply = kReciprocal},
     "the same with use_ue8m0"},
    {"transformers",
     Fp8Block,
     kNotShipped,
     {.formula = Formula::Inverse, .zero_scale = ZeroScale::One, .apply = ApplyScale::Inverse},
     "Transformers Fp8Quantize"},

    {"rceil", Mx, kLegal, kRceil, "AITER RoundUp, its default"},
    {"mxfp8", Mx, kLegal, kRceil, "the same as rceil"},
    {"mxfp4", Mx, kLegal, kRceil, "the same as rceil"},
    {"aiter_kernel",
     Mx,
     kLegal,
     {.amax_floor = 1e-10F, .formula = Formula::Multiply, .pow2 = PowerOfTwo::Up},
     "AITER fused_moe activations; MegaMoE's input"},
    {"flashinfer",
     Mx,
     kLegal,
     {.formula = Formula::Multiply, .pow2 = PowerOfTwo::Up, .nan = NanRule::Max, .flush = true},
     "FlashInfer mxfp8_quantize and mxfp4_quantize"},
    {"even",
     Mx,
     kLegal,
     {.formula = Formula::Binade, .pow2 = PowerOfTwo::Even},
     "Quark; AITER dynamic_mxfp4_quant; vLLM mxfp4_quantize"},
    {"mx_nearest", Mx, kLegal, kMxNearest, "AITER's fused epilogues"},
    {"aiter_megamoe_mid", Mx, kLegal, kMxNearest, "the same as mx_nearest: MegaMoE between its GEMMs"},
    {"floor",
     Mx,
     kLegal,
     {.formula = Formula::Binade, .pow2 = PowerOfTwo::Down},
     "the OCP MX rule; AITER RoundDown"},
    {"ceil", Mx, kLegal, {.formula = Formula::Binade, .pow2 = PowerOfTwo::Up}, "AITER Ceil"},
    {"even_ties_away",
     Mx,
     kNotShipped,
     {.formula = Formula::Binade, .pow2 = PowerOfTwo::Even, .rounding = Rounding::NearestAway},
     "the reference in AITER's test_moe_mx.py"},

    {"fast",
     Nvfp4,
     kLegal,
     {.formula = Formula::Multiply, .apply = kReciprocal},
     "FlashInfer's default, with exact reciprocals"},
    {"exact",
     Nvfp4,
     kLegal,
     {.formula = Formula::GlobalFirst,
      .zero_scale = ZeroScale::Largest,
      .apply = kReciprocal,
      .negative_zero = NegativeZero::DropInZeroGroup},
     "FlashInfer without fast math"},
    {"ref", Nvfp4, kLegal, kNvfp4Reference, "vLLM's emulation; FlashInfer's test reference"},
    {"nvfp4", Nvfp4, kLegal, kNvfp4Reference, "the same as ref"},

    {"vllm_triton", Int8, kLegal, kVllmTriton, "vLLM per_token_quant_int8, which its fused MoE calls"},
    {"int8_token", Int8, kLegal, kVllmTriton, "the same as vllm_triton"},
    {"vllm_cuda", Int8, kLegal, {.apply = ApplyScale::Ratio}, "vLLM dynamic_scaled_int8_quant"},
    {"int8_token_rne", Int8, kLegal, {.amax_floor = 1e-10F}, "division, with ties to even"},
    {"aiter_ref", Int8, kNotShipped, kTruncate, "AITER's torch pertoken_quant"},
    {"int8_token_trunc", Int8, kNotShipped, kTruncate, "the same as aiter_ref"},
    {"kunlun_weight", Int8, kNotShipped, {.amax_floor = 1e-6F}, "vLLM-Kunlun's loader"},

    {"gptq_sym", Int4, kNotShipped, {}, "vLLM quantize_weights"},
    {"awq_zp", Int4, kNotShipped, {.amax_floor = 1e-5F, .asymmetric = true}, "the same with zero points"},
});

}  // namespace

std::span<const QuantizerVariant> quantizer_variants() { return kVariants; }

}  // namespace moecheck
