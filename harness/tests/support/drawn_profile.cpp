#include "harness/tests/support/drawn_profile.h"

#include <fmt/core.h>

#include <algorithm>

#include "harness/identify/function_values.h"
#include "harness/verdicts/legal/activation.h"
#include "reference/ops/ops.h"
#include "reference/ops/problem.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

std::vector<Scaling> scalings_for(const Scheme& operands) {
  using enum Scaling;
  if (!operands.weights.scaled()) return {Exact, None};
  if (!operands.weights.blocked()) return {Exact, Tensor, Row};
  std::vector<Scaling> scalings;
  for (size_t i = 0; i < kScalingNames.names.size(); ++i) {
    const auto scaling = static_cast<Scaling>(i);
    if (scaling != Tensor && scaling != Row && scaling != BlockRescaled) scalings.push_back(scaling);
  }
  return scalings;
}

GemmArithmetic draw_gemm(Dice& dice, const Scheme& operands, const std::string& arch) {
  std::vector<const MatrixUnit*> units = units_for(operands);
  std::erase_if(units, [&](const MatrixUnit* unit) { return !is_on_device(*unit, arch); });
  GemmArithmetic gemm{std::string(dice.pick(units)->name)};
  do {
    gemm.scaling = dice.pick(scalings_for(operands));
    gemm.interval = dice.pick<int64_t>({0, 0, 0, 0, 32, 64, 128, 256});
    gemm.splits = dice.one_in(5) ? dice.pick<int64_t>({2, 3, 4, 8}) : 1;
    gemm.interleave = gemm.splits == 2 && dice.one_in(2) ? 64 : 0;
    gemm.rounds_scales = operands.weights.scale == &kF32 && dice.one_in(10);
  } while (!accepts(gemm, operands));
  return gemm;
}

Scheme operands_of(Scheme scheme, const std::string& variant) {
  if (variant == "none") scheme.activations = {scheme.dtype};
  if (variant.ends_with("/group=64")) scheme.activations.block_cols = 64;
  return scheme;
}

// Returns the device.
std::string draw_gemms(Dice& dice, const Scheme& scheme, Profile& profile) {
  const Scheme first = operands_of(scheme, profile.x_quant);
  const Scheme second = operands_of(scheme, profile.act_quant);
  profile.gemm1 = draw_gemm(dice, first, "");
  std::string arch = device_with(find_unit(profile.gemm1.unit));
  const bool alike = !dice.one_in(4) && accepts(profile.gemm1, second);
  profile.gemm2 = alike ? profile.gemm1 : draw_gemm(dice, second, arch);
  return arch;
}

std::vector<EpilogueStep> draw_epilogue(Dice& dice, bool with_scales) {
  using enum EpilogueStep;
  std::vector<EpilogueStep> steps;
  if (with_scales) {
    steps = dice.pick<std::vector<EpilogueStep>>(
        {{}, {}, {ScaleProduct}, {ActivationScale, WeightScale}, {WeightScale, ActivationScale}});
  }
  for (const EpilogueStep step : {Bias, RouterWeight}) {
    if (dice.one_in(2)) continue;
    const auto position = static_cast<int64_t>(dice.one_in(4) ? dice.below(steps.size() + 1) : steps.size());
    steps.insert(steps.begin() + position, step);
  }
  return steps;
}

void draw_roundings(Dice& dice, Profile& profile) {
  // A rank's sum comes after these, and only a collective layer has one.
  for (size_t i = 0; i <= static_cast<size_t>(RoundingPoint::Out); ++i) {
    if (dice.one_in(2)) profile.round.insert(static_cast<RoundingPoint>(i));
  }
  using enum Combine;
  profile.combine = dice.pick<Combine>({F32, F32ByExpert, F32Fma, BySlot, ByExpert, Exact});
}

void draw_quantizers(Dice& dice, const Problem& problem, const Quantization& target, Profile& profile) {
  if (!target.scaled()) return;
  const auto x_variants = legal_quantizers(target, static_cast<bool>(problem.find("x_scale")));
  const auto act_variants = legal_quantizers(target, static_cast<bool>(problem.find("act_scale")));
  profile.x_quant = dice.pick(x_variants);
  const bool alike = !dice.one_in(3) && x_variants == act_variants;
  profile.act_quant = alike ? profile.x_quant : dice.pick(act_variants);
  if (!dice.one_in(3) || target.scale != &kF32) return;
  profile.x_quant = dice.pick(
      shipped_quantizer_values(target, static_cast<bool>(problem.find("x_scale")), profile.x_quant));
  if (alike) profile.act_quant = profile.x_quant;
}

std::optional<ExtraQuantization> draw_extra_quantization(Dice& dice, int64_t width) {
  const auto scheme = dice.pick<std::string>({"fp8_block", "mxfp8", "fp8_channel"});
  const Quantization target = find_scheme(scheme).activations;
  if (target.blocked() && width % target.block_cols != 0) return std::nullopt;
  return ExtraQuantization{scheme, dice.pick(legal_quantizers(target, false))};
}

enum class Extra : uint8_t {
  NarrowSplits,
  Gemm1Quant,
  RouteQuant,
  Wider,
  OwnQuantizer,
  BiasBf16,
  FinerGroups,
  Rescaled,
  OwnUnit,
  Count
};

void draw_extra(Dice& dice, Extra extra, const LayerSpec& spec, Profile& profile) {
  const bool scaled = spec.scheme.activations.scaled();
  if (extra == Extra::Gemm1Quant) profile.gemm1_quant = draw_extra_quantization(dice, spec.gemm1_width());
  if (extra == Extra::RouteQuant) profile.route_quant = draw_extra_quantization(dice, spec.hidden);
  if (extra == Extra::BiasBf16) profile.bias_bf16 = true;
  if (extra == Extra::FinerGroups && spec.scheme.name == "fp8_block" && spec.hidden > 0)
    profile.act_quant += "/group=64";
  if (extra == Extra::Wider && spec.hidden > 0) {
    profile.act_quant = "none";
    if (scaled && dice.one_in(2)) profile.x_quant = "none";
  }
  if (extra == Extra::OwnQuantizer && scaled) {
    const auto change =
        dice.pick<std::string>({"/round=away", "/apply=divide", "/apply=reciprocal", "/amax_floor=1e-6"});
    profile.x_quant += change;
    profile.act_quant += change;
  }
}

// An op alone counts as a layer without sizes.
LayerSpec spec_to_draw_for(const Problem& problem) {
  if (op_of(problem) == Op::MoeLayer) return layer_spec(problem);
  return {.scheme = scheme_of(problem).value_or(find_scheme("bf16")), .activation = activation_of(problem)};
}

void draw_own_unit(Dice& dice, const Scheme& scheme, Profile& profile) {
  const int step = dice.pick<int>({4, 8, 16, 32});
  const int bits = dice.pick<int>({14, 16, 19, 22, 26});
  const auto rounding = dice.pick<std::string>({"", "", "/round=even", "/align=down/round=down"});
  const std::string unit(find_unit(fmt::format("truncated/L={}/F={}{}", step, bits, rounding)).name);
  const GemmArithmetic gemm{unit, 0,
                            scheme.weights.blocked()  ? Scaling::Block
                            : scheme.weights.scaled() ? Scaling::Tensor
                                                      : Scaling::None};
  if (accepts(gemm, scheme)) profile.gemm1 = profile.gemm2 = gemm;
}

void draw_narrow_splits(Dice& dice, GemmArithmetic& gemm) {
  if (gemm.scaling == Scaling::Exact) gemm.scaling = Scaling::None;
  gemm.splits = dice.pick<int64_t>({2, 4, 8});
  gemm.narrow_splits = true;
}

}  // namespace

DrawnProfile draw_legal_profile(const Problem& problem, uint64_t seed, bool extras) {
  const LayerSpec spec = spec_to_draw_for(problem);
  Dice dice(seed);
  Profile profile{.name = "drawn-" + std::to_string(seed),
                  .exact_shared_gate = static_cast<bool>(problem.find("shared_gate"))};
  draw_roundings(dice, profile);
  // A formula that does not take its argument from `a` cannot go with act_steps.
  do {
    profile.act_math = dice.pick(math_values(spec.activation, {}));
  } while (formula_error(spec.activation, profile.activation_arithmetic(kF32)) > kSigmoidError);
  if (profile.combine == Combine::F32 || profile.combine == Combine::F32Fma)
    profile.sum_order =
        dice.pick<SumOrder>({{}, {}, {.lanes = 2}, {.lanes = 4, .merge = LaneMerge::Pairs}, {.run = 2}});
  draw_quantizers(dice, problem, spec.scheme.activations, profile);
  const Extra extra = extras && dice.one_in(3)
                          ? static_cast<Extra>(dice.below(static_cast<uint64_t>(Extra::Count)))
                          : Extra::Count;
  draw_extra(dice, extra, spec, profile);
  std::string arch = draw_gemms(dice, spec.scheme, profile);
  if (extra == Extra::NarrowSplits) {
    draw_narrow_splits(dice, profile.gemm1);
    if (dice.one_in(2)) draw_narrow_splits(dice, profile.gemm2);
  }
  if (extra == Extra::Rescaled && spec.scheme.name == "fp8_block" && !spec.scheme.fnuz) {
    profile.gemm1 = profile.gemm2 = {"sm90_wgmma_fp8", 0, Scaling::BlockRescaled};
    arch = "sm_90";
  }
  if (extra == Extra::OwnUnit) draw_own_unit(dice, spec.scheme, profile);
  // Parts that are rounded before their scales would overflow fp16.
  profile.epilogue = draw_epilogue(dice, spec.scheme.weights.scaled() && extra != Extra::NarrowSplits);
  if (dice.one_in(8)) arch.clear();
  if (spec.routed_scale != 1) {
    using enum ScaledValue;
    profile.routed_scale =
        dice.pick<ScaledValue>({Sum, RoundedSum, spec.weight_on == WeightOn::Output ? Weight : RoundedSum});
  }
  return {profile, required_declaration(profile, problem, arch), arch};
}

}  // namespace moecheck
