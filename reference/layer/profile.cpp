#include "reference/layer/profile.h"

#include <algorithm>
#include <bit>

#include "reference/core/error.h"
#include "reference/core/field_text.h"
#include "reference/formats/scheme.h"
#include "reference/layer/gemm_fields.h"
#include "reference/quantize/variant.h"

namespace moecheck {
namespace {

constexpr int64_t kProfileFormat = 1;

constexpr std::array kOtherSmoothKinds{ActivationKind::Gelu, ActivationKind::GeluTanh, ActivationKind::Situ};

std::string act_math_key(ActivationKind kind) { return "act_math." + kActivationNames.name(kind); }

std::vector<std::string> profile_keys() {
  std::vector<std::string> keys{"format",       "name",        "round",      "combine",
                                "epilogue",     "x_quant",     "act_quant",  "act_math",
                                "gemm1_quant",  "route_quant", "bias_dtype", "shared_gate",
                                "routed_scale", "weight_on",   "w_quant",    "dispatch_quant"};
  for (const std::string prefix : {"", "gemm1.", "gemm2."}) {
    for (const std::string_view key : kGemmKeys) keys.push_back(prefix + std::string(key));
  }
  for (const ActivationKind kind : kOtherSmoothKinds) keys.push_back(act_math_key(kind));
  keys.insert(keys.end(),
              {"shared.unit", "shared.interval", "shared.scaling", "shared.scale_dtype", "shared.x_quant",
               "shared.act_quant", "latent.unit", "latent.interval", "latent_norm", "zero_experts"});
  return keys;
}

ActivationMath read_act_math(const Params& params) {
  ActivationMath math = ActivationMath().with(ActivationKind::Silu, params.text("act_math", "correct"));
  for (const ActivationKind kind : kOtherSmoothKinds)
    math = math.with(kind, params.text(act_math_key(kind), "correct"));
  return math;
}

Params sum_order_fields(const SumOrder& order) {
  return {{"run", order.run},
          {"lanes", order.lanes},
          {"merge", kLaneMergeNames.name(order.merge)},
          {"second_first", kColumnsNames.name(order.second_first)}};
}

void read_combine(const std::string& text, Profile& profile) {
  const size_t slash = std::min(text.find('/'), text.size());
  profile.combine = kCombineNames.parse(text.substr(0, slash));
  const Params fields = read_fields(text.substr(slash), "combine");
  if (!fields.empty() && profile.combine != Combine::F32 && profile.combine != Combine::F32Fma)
    refuse("only the sums f32 and f32_fma have an order to give, not '{}'", text);
  fields.allow_only({"run", "lanes", "merge", "second_first"}, "field of combine");
  const SumOrder order{fields.integer("run", 0), fields.integer("lanes", 1),
                       kLaneMergeNames.parse(fields.text("merge", "in_order")),
                       kColumnsNames.parse(fields.text("second_first", "none"))};
  if (order.run < 0) refuse("the run of a sum must not be negative, as {} is", order.run);
  if (order.lanes < 1 || order.lanes > 64 || !std::has_single_bit(static_cast<uint64_t>(order.lanes)))
    refuse("the lanes of a sum must be a power of two up to 64, not {}", order.lanes);
  profile.sum_order = order;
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
  if (!target.scaled() || target.per_tensor() || target.global_scale) {
    refuse("{} needs a scheme whose activations have a scale for each row or group, not {}", key, parts[0]);
  }
  if (parts.size() == 2 && parse_quantizer(parts[1], target).group != 0)
    refuse("only act_quant may have a group of its own, not {}", key);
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
  if (check_quantizer_text(variant).group != 0 && key != "act_quant")
    refuse("only act_quant may have a group of its own, not {}", key);
  return same_name(variant, "none") ? "none" : variant;
}

// Whether a field that has only one value is given.
bool read_choice(const Params& params, const std::string& key, const std::string& value) {
  if (!same_name(params.text(key, value), value)) refuse_unknown(key, params.text(key), {value});
  return params.has(key);
}

std::optional<GemmArithmetic> read_part_gemm(const Params& params, const std::string& prefix) {
  const Params fields = params.under(prefix);
  GemmArithmetic gemm;
  if (read_gemm(fields, "", gemm)) return gemm;
  if (!fields.empty()) refuse("{0}{1} needs {0}unit", prefix, fields.entries().begin()->first);
  return std::nullopt;
}

void read_parts(const Params& params, Profile& profile) {
  profile.exact_shared_gate = read_choice(params, "shared_gate", "exact");
  if (const std::optional<GemmArithmetic> gemm = read_part_gemm(params, "shared."))
    profile.shared = {*gemm, read_quantizer(params, "shared.x_quant"),
                      read_quantizer(params, "shared.act_quant")};
  profile.latent = read_part_gemm(params, "latent.");
  profile.latent_norm_divides = read_choice(params, "latent_norm", "divide");
  profile.zero_experts_last = read_choice(params, "zero_experts", "last");
}

void write_parts(Params& params, const Profile& profile) {
  if (profile.exact_shared_gate) params.set("shared_gate", "exact");
  if (const std::optional<SharedArithmetic>& shared = profile.shared) {
    params.merge(gemm_params(shared->gemm, false), "shared.");
    if (!shared->x_quant.empty()) params.set("shared.x_quant", shared->x_quant);
    if (!shared->act_quant.empty()) params.set("shared.act_quant", shared->act_quant);
  }
  if (profile.latent)
    params.merge({{"unit", profile.latent->unit}, {"interval", profile.latent->interval}}, "latent.");
  if (profile.latent_norm_divides) params.set("latent_norm", "divide");
  if (profile.zero_experts_last) params.set("zero_experts", "last");
}

}  // namespace

Profile open_profile() { return profile_from_params({}); }

Profile overlaid(Profile found, const Profile& declared) {
  const auto take = [&](ProfileField field, auto... members) {
    if (declared.is_open(field)) return;
    ((found.*members = declared.*members), ...);
    found.open.erase(field);
  };
  take(ProfileField::Round, &Profile::round);
  take(ProfileField::Combine, &Profile::combine, &Profile::sum_order);
  take(ProfileField::Epilogue, &Profile::epilogue);
  take(ProfileField::XQuant, &Profile::x_quant);
  take(ProfileField::ActQuant, &Profile::act_quant);
  take(ProfileField::ActMath, &Profile::act_math);
  if (declared.gemm1.splits > 1) found.gemm1 = with_splits_of(found.gemm1, declared.gemm1);
  if (declared.gemm2.splits > 1) found.gemm2 = with_splits_of(found.gemm2, declared.gemm2);
  take(ProfileField::Gemm1, &Profile::gemm1);
  take(ProfileField::Gemm2, &Profile::gemm2);
  for (const auto member : {&Profile::gemm1_quant, &Profile::route_quant}) {
    const std::optional<ExtraQuantization>& extra = declared.*member;
    std::optional<ExtraQuantization>& own = found.*member;
    if (extra && (!extra->variant.empty() || !own || own->scheme != extra->scheme)) own = extra;
  }
  if (declared.routed_scale) found.routed_scale = declared.routed_scale;
  if (!declared.w_quant.empty()) found.w_quant = declared.w_quant;
  if (!declared.dispatch_quant.empty()) found.dispatch_quant = declared.dispatch_quant;
  found.weighs_act |= declared.weighs_act;
  found.bias_bf16 |= declared.bias_bf16;
  found.exact_shared_gate |= declared.exact_shared_gate;
  if (declared.shared) found.shared = declared.shared;
  if (declared.latent) found.latent = declared.latent;
  found.latent_norm_divides |= declared.latent_norm_divides;
  found.zero_experts_last |= declared.zero_experts_last;
  return found;
}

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
  if (declared(ProfileField::Combine, params.has("combine"))) read_combine(params.text("combine"), profile);
  declared(ProfileField::Gemm1, read_gemm(params, "gemm1.", profile.gemm1));
  declared(ProfileField::Gemm2, read_gemm(params, "gemm2.", profile.gemm2));
  if (declared(ProfileField::Epilogue, params.has("epilogue"))) profile.epilogue = read_epilogue(params);
  if (declared(ProfileField::XQuant, params.has("x_quant")))
    profile.x_quant = read_quantizer(params, "x_quant");
  if (declared(ProfileField::ActQuant, params.has("act_quant")))
    profile.act_quant = read_quantizer(params, "act_quant");
  if (declared(ProfileField::ActMath, params.has("act_math") || !params.under("act_math.").empty())) {
    profile.act_math = read_act_math(params);
  }
  profile.w_quant =
      same_name(params.text("w_quant", ""), kFp8Table) ? kFp8Table : read_quantizer(params, "w_quant");
  if (profile.w_quant == "none") profile.w_quant.clear();
  profile.dispatch_quant = read_quantizer(params, "dispatch_quant");
  if (profile.dispatch_quant == "none")
    refuse("dispatch_quant must name a quantizer, since the tokens travel in FP8");
  profile.gemm1_quant = read_extra(params, "gemm1_quant");
  profile.route_quant = read_extra(params, "route_quant");
  if (params.has("routed_scale")) profile.routed_scale = kScaledValueNames.parse(params.text("routed_scale"));
  profile.weighs_act =
      EnumNames<bool, 2>{"weight_on", {"output", "act"}}.parse(params.text("weight_on", "output"));
  const Format& bias_dtype = find_format(params.text("bias_dtype", "f32"));
  if (&bias_dtype != &kF32 && &bias_dtype != &kBf16)
    refuse("bias_dtype must be f32 or bf16, not {}", bias_dtype.name);
  profile.bias_bf16 = &bias_dtype == &kBf16;
  read_parts(params, profile);
  return profile;
}

Params to_params(const Profile& profile) {
  Params params{{"format", kProfileFormat}, {"name", profile.name}};
  const auto declare = [&](ProfileField field, const std::string& value) {
    if (!profile.is_open(field)) params.set(kProfileFieldNames.name(field), value);
  };
  declare(ProfileField::Round, list_text(profile.round, kRoundingPointNames));
  declare(ProfileField::Combine,
          kCombineNames.name(profile.combine) +
              changed_fields(sum_order_fields(profile.sum_order), sum_order_fields({})));
  declare(ProfileField::Epilogue, list_text(profile.epilogue, kEpilogueStepNames));
  declare(ProfileField::XQuant, profile.x_quant.empty() ? "default" : profile.x_quant);
  declare(ProfileField::ActQuant, profile.act_quant.empty() ? "default" : profile.act_quant);
  declare(ProfileField::ActMath, profile.act_math.text(ActivationKind::Silu));
  for (const ActivationKind kind : kOtherSmoothKinds) {
    if (profile.act_math.formula(kind) != nullptr && !profile.is_open(ProfileField::ActMath))
      params.set(act_math_key(kind), profile.act_math.text(kind));
  }
  const Params first = gemm_params(profile.gemm1, profile.is_open(ProfileField::Gemm1));
  const Params second = gemm_params(profile.gemm2, profile.is_open(ProfileField::Gemm2));
  params.merge(first, first == second ? "" : "gemm1.");
  params.merge(second, first == second ? "" : "gemm2.");
  if (!profile.w_quant.empty()) params.set("w_quant", profile.w_quant);
  if (!profile.dispatch_quant.empty()) params.set("dispatch_quant", profile.dispatch_quant);
  write_extra(params, "gemm1_quant", profile.gemm1_quant);
  write_extra(params, "route_quant", profile.route_quant);
  if (profile.routed_scale) params.set("routed_scale", kScaledValueNames.name(*profile.routed_scale));
  if (profile.weighs_act) params.set("weight_on", "act");
  if (profile.bias_bf16) params.set("bias_dtype", "bf16");
  write_parts(params, profile);
  return params;
}

}  // namespace moecheck
