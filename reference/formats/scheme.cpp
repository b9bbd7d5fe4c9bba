#include "reference/formats/scheme.h"

#include <algorithm>
#include <array>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

constexpr int64_t kUsualGroup = 128;
// A matrix unit takes 16 FP8 values or more at a time.
constexpr int64_t kFp8GroupMultiple = 16;

struct NamedFormat {
  std::string_view name;
  Quantization quantization;
};

// In these tables, bf16 stands for the layer's dtype.
constexpr Quantization kDense{&kBf16};
constexpr Quantization kFp8Tensor{&kE4m3, &kF32, kWholeAxis, kWholeAxis};
constexpr Quantization kFp8Row{&kE4m3, &kF32, 1, kWholeAxis};
constexpr Quantization kInt8Row{&kInt8, &kF32, 1, kWholeAxis};
constexpr Quantization kMxFp8{&kE4m3, &kE8m0, 1, 32};
constexpr Quantization kMxFp4{&kE2m1, &kE8m0, 1, 32};
constexpr Quantization kNvFp4{&kE2m1, &kE4m3, 1, 16, true};

constexpr auto kWeightFormats = std::to_array<NamedFormat>({
    {"fp8_tensor", kFp8Tensor},
    {"fp8_channel", kFp8Row},
    {"fp8_block", {&kE4m3, &kF32, kUsualGroup, kUsualGroup}},
    {"mxfp8", kMxFp8},
    {"mxfp4", kMxFp4},
    {"nvfp4", kNvFp4},
    {"int8", kInt8Row},
    {"int8_group", {&kInt8, &kBf16, 1, kUsualGroup}},
    {"int4", {&kUint4, &kBf16, 1, kUsualGroup, false, true}},
});

constexpr auto kActivationFormats = std::to_array<NamedFormat>({
    {"a16", kDense},
    {"fp8_tensor", kFp8Tensor},
    {"fp8_token", kFp8Row},
    {"fp8_block", {&kE4m3, &kF32, 1, kUsualGroup}},
    {"mxfp8", kMxFp8},
    {"mxfp4", kMxFp4},
    {"nvfp4", kNvFp4},
    {"nvfp4_token", {&kE2m1, &kE4m3, 1, 16, true, false, true}},
    {"int8", kInt8Row},
});

enum class Standing : uint8_t { Standard, Shipped, Other };

struct ListedPair {
  std::string_view spelled;  // WEIGHTS_ACTIVATIONS
  Standing standing;
  std::string_view name;  // empty: as it is spelled
};

constexpr auto kListedPairs = std::to_array<ListedPair>({
    {"fp8_tensor_fp8_tensor", Standing::Standard, "fp8_tensor"},
    {"fp8_channel_fp8_token", Standing::Standard, "fp8_channel"},
    {"fp8_block_fp8_block", Standing::Standard, "fp8_block"},
    {"mxfp8_mxfp8", Standing::Standard, "mxfp8"},
    {"mxfp4_mxfp4", Standing::Standard, "mxfp4"},
    {"mxfp4_mxfp8", Standing::Standard, "mxfp4_a8"},
    {"mxfp4_a16", Standing::Standard},
    {"nvfp4_nvfp4", Standing::Standard, "nvfp4"},
    {"int8_int8", Standing::Standard, "int8"},
    {"int4_a16", Standing::Standard},
    {"fp8_tensor_a16", Standing::Shipped},
    {"fp8_channel_a16", Standing::Shipped},
    {"fp8_block_a16", Standing::Shipped},
    {"nvfp4_a16", Standing::Shipped},
    {"int8_a16", Standing::Shipped},
    {"int8_group_a16", Standing::Shipped},
    {"int4_fp8_token", Standing::Shipped, "int4_a8"},
    {"int4_fp8_tensor", Standing::Shipped},
    {"int4_int8", Standing::Shipped},
    {"mxfp4_fp8_block", Standing::Shipped},
    {"mxfp4_fp8_tensor", Standing::Shipped},
    {"nvfp4_nvfp4_token", Standing::Shipped, "nvfp4_token"},
});

struct Pair {
  std::string name;
  std::string spelled;
  NamedFormat weights;
  NamedFormat activations;
  Standing standing = Standing::Other;
  const Format* dtype = nullptr;  // null: either
};

std::vector<Pair> make_pairs() {
  std::vector<Pair> others;
  for (const NamedFormat& weights : kWeightFormats) {
    for (const NamedFormat& activations : kActivationFormats) {
      const std::string spelled = fmt::format("{}_{}", weights.name, activations.name);
      others.push_back({spelled, spelled, weights, activations});
    }
  }
  std::vector<Pair> pairs{
      {"bf16", "bf16", {"bf16", kDense}, kActivationFormats[0], Standing::Standard, &kBf16},
      {"fp16", "fp16", {"fp16", kDense}, kActivationFormats[0], Standing::Standard, &kFp16}};
  for (const ListedPair& listed : kListedPairs) {
    const auto found = std::ranges::find(others, listed.spelled, &Pair::spelled);
    Pair& pair = pairs.emplace_back(*found);
    others.erase(found);
    pair.standing = listed.standing;
    if (!listed.name.empty()) pair.name = listed.name;
  }
  pairs.insert(pairs.end(), others.begin(), others.end());
  return pairs;
}

// The listed ones come first, in their order.
const std::vector<Pair>& all_pairs() {
  static const std::vector<Pair> pairs = make_pairs();
  return pairs;
}

std::vector<std::string> names_up_to(Standing standing) {
  std::vector<std::string> names;
  for (const Pair& pair : all_pairs()) {
    if (pair.standing <= standing) names.push_back(pair.name);
  }
  return names;
}

const Pair* pair_named(std::string_view name) {
  const auto found = std::ranges::find_if(all_pairs(), [&](const Pair& pair) {
    return same_name(pair.name, name) || same_name(pair.spelled, name);
  });
  return found == all_pairs().end() ? nullptr : &*found;
}

const Pair& find_pair(std::string_view name) {
  if (const Pair* pair = pair_named(name)) return *pair;
  std::vector<std::string> known = scheme_names();
  known.emplace_back("and the other pairs of `moecheck list schemes`");
  refuse_unknown("scheme", name, known);
}

bool strip_fnuz(std::string_view& name) {
  constexpr std::string_view kSuffix = "_fnuz";
  if (name.size() <= kSuffix.size() || !same_name(name.substr(name.size() - kSuffix.size()), kSuffix))
    return false;
  name.remove_suffix(kSuffix.size());
  return true;
}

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

void choose_fnuz(Scheme& scheme) {
  if (!scheme.has_fnuz_form())
    refuse("scheme {} has no fnuz form; fp8_tensor, fp8_channel and fp8_block do", scheme.name);
  scheme.fnuz = true;
  for (Quantization* side : {&scheme.weights, &scheme.activations}) {
    if (side->has_fnuz_form()) side->element = &kE4m3Fnuz;
  }
}

}  // namespace

// No device has both kinds of FP8, and MXFP8 has only the one.
bool Scheme::has_fnuz_form() const {
  const auto is_mxfp8 = [](const Quantization& side) {
    return side.element == &kE4m3 && side.scale == &kE8m0;
  };
  return (weights.has_fnuz_form() || activations.has_fnuz_form()) && !is_mxfp8(weights) &&
         !is_mxfp8(activations);
}

int64_t Scheme::group_size() const {
  if (weights.takes_group_size()) return weights.block_cols;
  return activations.takes_group_size() ? activations.block_cols : 0;
}

std::vector<std::string> standard_scheme_names() { return names_up_to(Standing::Standard); }
std::vector<std::string> scheme_names() { return names_up_to(Standing::Shipped); }
std::vector<std::string> all_scheme_names() { return names_up_to(Standing::Other); }

std::string scheme_label(const Scheme& scheme) {
  return std::string(scheme.name) + (scheme.fnuz ? "_fnuz" : "");
}

bool is_scheme_name(std::string_view name) {
  strip_fnuz(name);
  return pair_named(name) != nullptr;
}

Scheme find_scheme(std::string_view name, SchemeOptions options) {
  options.fnuz |= strip_fnuz(name);
  const Pair& pair = find_pair(name);
  Scheme scheme{pair.name, pair.dtype, false, pair.weights.quantization, pair.activations.quantization};
  choose_dtype(scheme, options.dtype);
  if (options.fnuz) choose_fnuz(scheme);
  return options.group_size == 0 ? scheme : with_group_size(scheme, options.group_size);
}

std::string_view weight_format_name(const Scheme& scheme) { return find_pair(scheme.name).weights.name; }
std::string_view activation_format_name(const Scheme& scheme) {
  return find_pair(scheme.name).activations.name;
}

Scheme with_group_size(const Scheme& scheme, int64_t group_size) {
  if (scheme.group_size() == 0 && group_size != scheme.weights.block_cols)
    refuse("scheme {} takes no group_size; those with int4, int8_group or fp8_block do", scheme.name);
  Scheme result = scheme;
  for (Quantization* side : {&result.weights, &result.activations}) {
    if (!side->takes_group_size()) continue;
    if (group_size < 2 || group_size % 2 != 0)
      refuse("group_size must be a positive even number, not {}", group_size);
    if (scheme.activations.scaled() || side->scale == &kF32) {
      if (group_size % kFp8GroupMultiple != 0)
        refuse("the group_size of {} must be a multiple of {}, not {}", scheme.name, kFp8GroupMultiple,
               group_size);
    }
    side->block_cols = group_size;
    if (side->block_rows > 1) side->block_rows = group_size;
  }
  return result;
}

std::vector<std::string> features_of(const Scheme& scheme) {
  if (find_pair(scheme.name).standing != Standing::Standard) return {std::string(scheme.name)};
  if (scheme.weights.block_rows > 1 && scheme.group_size() != kUsualGroup) return {kGroupSizeFeature};
  return {};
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
  const bool has_integer_groups = scheme.weights.scale == scheme.dtype;
  if (has_integer_groups || (scheme.group_size() != 0 && scheme.group_size() != kUsualGroup))
    params.set("group_size", scheme.group_size());
  return params;
}

}  // namespace moecheck
