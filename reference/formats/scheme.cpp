#include "reference/formats/scheme.h"

#include <array>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

// In this table, bf16 stands for the layer's dtype unless `dtype` fixes it.
constexpr Quantization kDense{&kBf16};
constexpr Quantization kFp8Tensor{&kE4m3, &kF32, kWholeAxis, kWholeAxis};
constexpr Quantization kFp8Row{&kE4m3, &kF32, 1, kWholeAxis};
constexpr Quantization kInt8Row{&kInt8, &kF32, 1, kWholeAxis};
constexpr Quantization kMxFp8{&kE4m3, &kE8m0, 1, 32};
constexpr Quantization kMxFp4{&kE2m1, &kE8m0, 1, 32};
constexpr Quantization kNvFp4{&kE2m1, &kE4m3, 1, 16, true};

constexpr std::array<Scheme, 12> kSchemes{{
    {"bf16", &kBf16, false, kDense, kDense},
    {"fp16", &kFp16, false, kDense, kDense},
    {"fp8_tensor", nullptr, false, kFp8Tensor, kFp8Tensor},
    {"fp8_channel", nullptr, false, kFp8Row, kFp8Row},
    {"fp8_block", nullptr, false, {&kE4m3, &kF32, 128, 128}, {&kE4m3, &kF32, 1, 128}},
    {"mxfp8", nullptr, false, kMxFp8, kMxFp8},
    {"mxfp4", nullptr, false, kMxFp4, kMxFp4},
    {"mxfp4_a8", nullptr, false, kMxFp4, kMxFp8},
    {"mxfp4_a16", nullptr, false, kMxFp4, kDense},
    {"nvfp4", nullptr, false, kNvFp4, kNvFp4},
    {"int8", nullptr, false, kInt8Row, kInt8Row},
    {"int4_a16", nullptr, false, {&kUint4, &kBf16, 1, 128, false, true}, kDense},
}};

void choose_dtype(Scheme& scheme, const Format* dtype) {
  if (dtype != nullptr && dtype != &kBf16 && dtype != &kFp16) {
    refuse("a layer's dtype must be bf16 or fp16, not {}", dtype->name);
  }
  if (dtype != nullptr && scheme.dtype != nullptr && dtype != scheme.dtype) {
    refuse("scheme {} cannot have dtype {}; use scheme {}", scheme.name, dtype->name, dtype->name);
  }
  if (scheme.dtype == nullptr) scheme.dtype = dtype != nullptr ? dtype : &kBf16;
  for (Quantization* side : {&scheme.weights, &scheme.activations}) {
    if (side->element == &kBf16) side->element = scheme.dtype;
    if (side->scale == &kBf16) side->scale = scheme.dtype;
  }
}

}  // namespace

std::vector<std::string> scheme_names() {
  std::vector<std::string> names;
  names.reserve(kSchemes.size());
  for (const Scheme& scheme : kSchemes) names.emplace_back(scheme.name);
  return names;
}

std::string scheme_label(const Scheme& scheme) {
  return std::string(scheme.name) + (scheme.fnuz ? "_fnuz" : "");
}

Scheme find_scheme(std::string_view name, SchemeOptions options) {
  constexpr std::string_view kSuffix = "_fnuz";
  if (name.size() > kSuffix.size() && same_name(name.substr(name.size() - kSuffix.size()), kSuffix)) {
    name.remove_suffix(kSuffix.size());
    options.fnuz = true;
  }
  Scheme scheme = find_by_name(kSchemes, name, "scheme");
  choose_dtype(scheme, options.dtype);
  if (options.fnuz) {
    if (!scheme.weights.has_fnuz_form()) {
      refuse("scheme {} has no fnuz form; fp8_tensor, fp8_channel and fp8_block do", scheme.name);
    }
    scheme.fnuz = true;
    scheme.weights.element = scheme.activations.element = &kE4m3Fnuz;
  }
  if (options.group_size != 0 && options.group_size != scheme.weights.block_cols) {
    if (!scheme.weights.zero_point) refuse("scheme {} takes no group_size; int4_a16 does", scheme.name);
    if (options.group_size < 2 || options.group_size % 2 != 0) {
      refuse("group_size must be a positive even number, not {}", options.group_size);
    }
    scheme.weights.block_cols = options.group_size;
  }
  return scheme;
}

Scheme scheme_from_params(const Params& params) {
  const Format* dtype = params.has("dtype") ? &find_format(params.text("dtype")) : nullptr;
  return find_scheme(params.text("scheme"),
                     {dtype, params.flag("fnuz", false), params.integer("group_size", 0)});
}

Params to_params(const Scheme& scheme) {
  Params params{{"scheme", std::string(scheme.name)},
                {"dtype", std::string(scheme.dtype->name)},
                {"fnuz", scheme.fnuz}};
  if (scheme.weights.zero_point) params.set("group_size", scheme.weights.block_cols);
  return params;
}

}  // namespace moecheck
