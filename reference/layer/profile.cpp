#include "reference/layer/profile.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/formats/scheme.h"
#include "reference/gemm/matrix_unit.h"
#include "reference/quantize/variant.h"

namespace moecheck {
namespace {

constexpr int64_t kProfileFormat = 1;
constexpr std::array<std::string_view, 5> kGemmKeys{"unit", "interval", "scaling", "splits", "narrow_splits"};

std::vector<std::string> profile_keys() {
  std::vector<std::string> keys{"format",     "name",        "round",        "combine",     "epilogue",
                                "x_quant",    "act_quant",   "act_math",     "gemm1_quant", "route_quant",
                                "bias_dtype", "shared_gate", "routed_scale", "weight_on"};
  for (const std::string prefix : {"", "gemm1.", "gemm2."}) {
    for (const std::string_view key : kGemmKeys) keys.push_back(prefix + std::string(key));
  }
  return keys;
}

// False when there is no unit. The GEMM is then open, but a declared split still counts.
bool read_gemm(const Params& profile, std::string_view prefix, GemmArithmetic& gemm) {
  Params params = profile;
  params.merge(profile.under(prefix));
  gemm.splits = params.integer("splits", 1);
  gemm.narrow_splits = params.flag("narrow_splits", false);
  if (gemm.splits < 1 || gemm.splits > 1024) refuse("splits must be between 1 and 1024, not {}", gemm.splits);
  const std::string_view unit = find_unit(params.text("unit", "exact")).name;
  const Scaling scaling = kScalingNames.parse(params.text("scaling", unit == "exact" ? "exact" : "none"));
  const int64_t interval = params.integer("interval", 0);
  if (interval < 0) refuse("interval must not be negative, as {} is", interval);
  if (!params.has("unit")) return false;
  gemm.unit = unit;
  gemm.scaling = scaling;
  gemm.interval = interval;
  return true;
}

Params gemm_params(const GemmArithmetic& gemm, bool open) {
  Params params;
  if (!open)
    params = {
        {"unit", gemm.unit}, {"interval", gemm.interval}, {"scaling", kScalingNames.name(gemm.scaling)}};
  if (gemm.splits > 1) params.merge({{"splits", gemm.splits}, {"narrow_splits", gemm.narrow_splits}});
  return params;
}

std::vector<EpilogueStep> read_epilogue(const Params& params) {
  std::vector<EpilogueStep> steps;
  for (const std::string& name : params.list("epilogue")) steps.push_back(kEpilogueStepNames.parse(name));
  const auto count = [&](EpilogueStep step) { return std::ranges::count(steps, step); };
  const int64_t products = count(EpilogueStep::ScaleProduct);
  if (std::max({count(EpilogueStep::ActivationScale) + products, count(EpilogueStep::WeightScale) + products,
                count(EpilogueStep::Bias), count(EpilogueStep::RouterWeight)}) > 1) {
    refuse("the epilogue '{}' applies a factor twice", params.text("epilogue"));
  }
  return steps;
}

std::optional<ExtraQuantization> read_extra(const Params& params, std::string_view key) {
  const std::vector<std::string> parts = split_list(params.text(key, "none"), ':');
  if (parts.empty() || parts[0] == "none") return std::nullopt;
  if (parts.size() > 2) refuse("{} must be SCHEME or SCHEME:VARIANT, not '{}'", key, params.text(key));
  const Quantization target = find_scheme(parts[0]).activations;
  if (!target.scaled() || target.takes_static_scale()) {
    refuse("{} needs a scheme whose activations have a scale for each row or group, not {}", key, parts[0]);
  }
  if (parts.size() == 2) parse_quantizer(parts[1], target);
  return ExtraQuantization{parts[0], parts.size() == 2 ? parts[1] : ""};
}

void write_extra(Params& params, std::string_view key, const std::optional<ExtraQuantization>& extra) {
  if (extra) params.set(key, extra->variant.empty() ? extra->scheme : extra->scheme + ":" + extra->variant);
}

template <typename Values, typename Names>
std::string list_text(const Values& values, const Names& names) {
  std::vector<std::string> items;
  items.reserve(values.size());
  for (const auto value : values) items.push_back(names.name(value));
  return join(items);
}

std::string read_quantizer(const Params& params, std::string_view key) {
  const std::string variant = params.text(key, "");
  if (variant.empty() || same_name(variant, "default")) return "";
  check_quantizer_text(variant);
  return same_name(variant, "none") ? "none" : variant;
}

}  // namespace

Profile open_profile() { return profile_from_params({}); }

Profile profile_from_params(const Params& params) {
  if (const int64_t format = params.integer("format", kProfileFormat); format != kProfileFormat) {
    refuse("this profile has format {}, and this moecheck reads format {}", format, kProfileFormat);
  }
  params.allow_only(profile_keys(), "profile field");
  Profile profile;
  const auto declared = [&](ProfileField field, bool given) {
    if (!given) profile.open.insert(field);
    return given;
  };
  const bool declares_nothing =
      std::ranges::all_of(params.entries(), [](const auto& entry) { return entry.first == "format"; });
  profile.name = params.text("name", declares_nothing ? "open" : "declared");
  if (declared(ProfileField::Round, params.has("round"))) {
    profile.round.clear();
    for (const std::string& name : params.list("round"))
      profile.round.insert(kRoundingPointNames.parse(name));
  }
  if (declared(ProfileField::Combine, params.has("combine")))
    profile.combine = kCombineNames.parse(params.text("combine"));
  declared(ProfileField::Gemm1, read_gemm(params, "gemm1.", profile.gemm1));
  declared(ProfileField::Gemm2, read_gemm(params, "gemm2.", profile.gemm2));
  if (declared(ProfileField::Epilogue, params.has("epilogue"))) profile.epilogue = read_epilogue(params);
  if (declared(ProfileField::XQuant, params.has("x_quant")))
    profile.x_quant = read_quantizer(params, "x_quant");
  if (declared(ProfileField::ActQuant, params.has("act_quant")))
    profile.act_quant = read_quantizer(params, "act_quant");
  if (declared(ProfileField::ActMath, params.has("act_math"))) {
    profile.act_math = kActivationMathNames.parse(params.text("act_math"));
  }
  profile.gemm1_quant = read_extra(params, "gemm1_quant");
  profile.route_quant = read_extra(params, "route_quant");
  if (params.has("routed_scale")) profile.routed_scale = kScaledValueNames.parse(params.text("routed_scale"));
  profile.weighs_act =
      EnumNames<bool, 2>{"weight_on", {"output", "act"}}.parse(params.text("weight_on", "output"));
  const Format& bias_dtype = find_format(params.text("bias_dtype", "f32"));
  if (&bias_dtype != &kF32 && &bias_dtype != &kBf16)
    refuse("bias_dtype must be f32 or bf16, not {}", bias_dtype.name);
  profile.bias_bf16 = &bias_dtype == &kBf16;
  profile.exact_shared_gate = params.has("shared_gate");
  if (!same_name(params.text("shared_gate", "exact"), "exact"))
    refuse_unknown("shared_gate", params.text("shared_gate"), {"exact"});
  return profile;
}

Params to_params(const Profile& profile) {
  Params params{{"format", kProfileFormat}, {"name", profile.name}};
  const auto declare = [&](ProfileField field, const std::string& value) {
    if (!profile.is_open(field)) params.set(kProfileFieldNames.name(field), value);
  };
  declare(ProfileField::Round, list_text(profile.round, kRoundingPointNames));
  declare(ProfileField::Combine, kCombineNames.name(profile.combine));
  declare(ProfileField::Epilogue, list_text(profile.epilogue, kEpilogueStepNames));
  declare(ProfileField::XQuant, profile.x_quant.empty() ? "default" : profile.x_quant);
  declare(ProfileField::ActQuant, profile.act_quant.empty() ? "default" : profile.act_quant);
  declare(ProfileField::ActMath, kActivationMathNames.name(profile.act_math));
  const Params first = gemm_params(profile.gemm1, profile.is_open(ProfileField::Gemm1));
  const Params second = gemm_params(profile.gemm2, profile.is_open(ProfileField::Gemm2));
  params.merge(first, first == second ? "" : "gemm1.");
  params.merge(second, first == second ? "" : "gemm2.");
  write_extra(params, "gemm1_quant", profile.gemm1_quant);
  write_extra(params, "route_quant", profile.route_quant);
  if (profile.routed_scale) params.set("routed_scale", kScaledValueNames.name(*profile.routed_scale));
  if (profile.weighs_act) params.set("weight_on", "act");
  if (profile.bias_bf16) params.set("bias_dtype", "bf16");
  if (profile.exact_shared_gate) params.set("shared_gate", "exact");
  return params;
}

}  // namespace moecheck
