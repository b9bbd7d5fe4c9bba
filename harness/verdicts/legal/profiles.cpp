#include "harness/verdicts/legal/profiles.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "harness/verdicts/legal/activation.h"
#include "harness/verdicts/legal/quantizer.h"
#include "reference/gemm/gemm.h"
#include "reference/layer/loader.h"
#include "reference/layer/sender.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// Hopper's and Ada's FP8 units keep this many bits, and no legal unit keeps fewer.
constexpr int kFewestFractionBits = 13;

struct Device {
  std::string_view name;
  std::string_view units;  // besides those that are software
};

constexpr std::string_view kBlackwellUnits =
    "sm90,sm90_k8,sm90_mma_fp8,sm90_widened_fp8,sm100_fp8,sm100_mxfp8,sm100_fp4,int8,int8_sat";
constexpr auto kDevices = std::to_array<Device>({
    {"cpu", "int8,int8_sat"},
    {"x86_64", "int8,int8_sat"},
    {"aarch64", "int8,int8_sat"},
    {"sm_80", "sm80,int8,int8_sat"},
    {"sm_86", "sm80,int8,int8_sat"},
    {"sm_87", "sm80,int8,int8_sat"},
    {"sm_89", "sm80,sm89_fp8,int8,int8_sat"},
    {"sm_90", "sm90,sm90_k8,sm90_wgmma_fp8,sm90_mma_fp8,sm90_widened_fp8,int8,int8_sat"},
    {"sm_100", kBlackwellUnits},
    {"sm_103", kBlackwellUnits},
    {"sm_110", kBlackwellUnits},
    {"sm_120", kBlackwellUnits},
    {"sm_121", kBlackwellUnits},
    {"gfx90a", "cdna2,cdna2_k2,int8"},
    {"gfx942", "cdna3,cdna3_fp8,int8"},
});

// A name may go on, as in "sm_90a" and "gfx942:xnack-".
auto find_device(std::string_view arch) {
  return std::ranges::find_if(kDevices, [&](const Device& device) { return arch.starts_with(device.name); });
}

bool has_unit(const Device& device, const MatrixUnit& unit) {
  return unit.software() || std::ranges::count(split_list(device.units), unit.name) > 0;
}

// Walks a profile's fields, noting what is illegal and what must be declared.
class Audit {
 public:
  Audit(const Profile& profile, const Problem& problem, std::string_view arch) : arch_(arch) {
    const Op op = op_of(problem);
    const bool layer = op == Op::MoeLayer;
    if (profile.bias_bf16 && problem.find("bias")) {
      legality.extras.emplace_back("routing bias cast to bf16");
      declaration.bias_bf16 = true;
    }
    if (layer || op == Op::Activation || op == Op::ActivationQuantize)
      check_activation(profile, activation_of(problem));
    if (layer || op == Op::Gemm) check_gemm(profile, problem, ProfileField::Gemm1, &Profile::gemm1);
    if (layer) check_gemm(profile, problem, ProfileField::Gemm2, &Profile::gemm2);
    if (!layer && op != Op::Quantize && op != Op::ActivationQuantize) return;
    const Quantization activations = scheme_of(problem).value().activations;
    if (op != Op::ActivationQuantize)
      check_input(profile, {activations, static_cast<bool>(problem.find("x_scale"))}, ProfileField::XQuant,
                  &Profile::x_quant);
    if (op == Op::Quantize) return;
    check_input(profile, {activations, static_cast<bool>(problem.find("act_scale"))}, ProfileField::ActQuant,
                &Profile::act_quant);
    if (!layer) return;
    if (layer_spec(problem).dispatch == Dispatch::Fp8) {
      check_quantizer({dispatch_quantizer({}).quantization}, "dispatch_quant", profile.dispatch_quant);
      declaration.dispatch_quant = profile.dispatch_quant;
    }
    check_extra(profile, "gemm1_quant", "GEMM1's output", &Profile::gemm1_quant);
    check_extra(profile, "route_quant", "each route's output", &Profile::route_quant);
    check_weights(profile, problem);
    check_loader(profile, problem);
    check_parts(profile, problem);
  }

  Legality legality;
  Profile declaration = open_profile();

 private:
  void add_extra(const std::string& extra) {
    if (std::ranges::count(legality.extras, extra) == 0) legality.extras.push_back(extra);
  }

  void check_loader(const Profile& profile, const Problem& problem) {
    if (!requantizes_weights(problem, profile)) return;
    const Scheme& scheme = layer_spec(problem).scheme;
    std::optional<std::string> objection;
    if (profile.w_quant != kFp8Table) {
      objection = quantizer_objection({scheme.weights}, profile.w_quant);
    } else if (!takes_fp8_table(scheme) || problem.experts->types().contains("w13_zero")) {
      objection = "needs INT4 weights without zero points, and FP8 activations";
    }
    if (objection && !legality.objection)
      legality.objection = fmt::format("w_quant '{}' {}", profile.w_quant, *objection);
    add_extra(fmt::format("a loader that quantizes the weights anew, by {}", profile.w_quant));
    declaration.w_quant = profile.w_quant;
  }

  // A factor may move only across steps that are linear.
  void check_weights(const Profile& profile, const Problem& problem) {
    const LayerSpec& spec = layer_spec(problem);
    const bool on_output = spec.weight_on == WeightOn::Output;
    if (profile.weighs_act && on_output) {
      add_extra("the router weight on h");
      declaration.weighs_act = true;
      if (problem.experts->types().contains("b2"))
        legality.objection = "weight_on 'act' leaves the router weight off b2";
    }
    if (spec.routed_scale == 1 || profile.routed_scale != ScaledValue::Weight) return;
    if (!on_output || profile.weighs_act)
      legality.objection = "routed_scale 'weight' needs the router weight on the output";
    // The scale then decides which codes a route gets.
    if (profile.route_quant) declaration.routed_scale = ScaledValue::Weight;
  }

  void check_activation(const Profile& profile, const Activation& activation) {
    const float error = formula_error(activation, profile.activation_arithmetic(kF32));
    if (error <= kSigmoidError) return;
    if (error > kNarrowSigmoidError) {
      legality.objection = fmt::format("act_math '{}' is not {} with alpha {}: it is off by {:.2g} times g",
                                       profile.act_math.text(activation.kind),
                                       kActivationNames.name(activation.kind), activation.alpha, error);
    }
    add_extra("an activation that is evaluated in 16 bits");
    declaration.act_math = profile.act_math;
    declaration.open.erase(ProfileField::ActMath);
  }

  void check_unit(const MatrixUnit& unit) {
    if (fraction_bits(unit) < kFewestFractionBits) {
      legality.objection =
          fmt::format("matrix unit {} keeps {} fraction bits, and none that ships has under {}", unit.name,
                      fraction_bits(unit), kFewestFractionBits);
    } else if (unit.exponent_floor > kF32.min_exponent()) {
      legality.objection = fmt::format("matrix unit {} loses small sums that fp32 holds", unit.name);
    }
  }

  // The other verdicts take these parts as open, so they may use only what is always legal.
  void check_parts(const Profile& profile, const Problem& problem) {
    const LayerSpec& spec = layer_spec(problem);
    const auto object_to = [&](std::string_view key, std::string_view value) {
      legality.objection =
          fmt::format("{} '{}' would have to be declared, which only the routed experts can do", key, value);
    };
    const auto check_part = [&](const std::string& prefix, const GemmArithmetic& gemm, const Scheme& scheme) {
      if (must_be_declared(find_unit(gemm.unit), scheme, arch_)) object_to(prefix + "unit", gemm.unit);
      if (gemm.scaling == Scaling::BlockRescaled)
        object_to(prefix + "scaling", kScalingNames.name(gemm.scaling));
      check_unit(find_unit(gemm.unit));
    };
    if (spec.latent && profile.latent)
      check_part("latent.", *profile.latent, find_scheme(spec.scheme.dtype->name));
    if (!profile.shared || spec.shared_scheme.value_or(spec.scheme) == spec.scheme) return;
    const Quantization& activations = spec.shared_scheme.value().activations;
    check_part("shared.", profile.shared->gemm, spec.shared_scheme.value());
    for (const auto& [key, variant, scale] :
         {std::tuple("shared.x_quant", profile.shared->x_quant, "x_scale"),
          {"shared.act_quant", profile.shared->act_quant, "act_scale"}}) {
      const QuantizerUse use{activations, activations.takes_static_scale() && problem.find(scale)};
      if (activations.scaled() && (variant == "none" || check_quantizer(use, key, variant)))
        object_to(key, variant);
    }
  }

  void check_gemm(const Profile& profile, const Problem& problem, ProfileField field,
                  GemmArithmetic Profile::* member) {
    const GemmArithmetic& gemm = profile.*member;
    if (gemm.narrow_splits && gemm.splits > 1) {
      add_extra("split-K with 16-bit adds");
      (declaration.*member).splits = gemm.splits;
      (declaration.*member).narrow_splits = true;
    }
    if (profile.is_open(field)) {
      // Beside a unit it is part of the kernel's arithmetic. Alone it says what the loader does.
      if (gemm.rounds_scales) add_extra("scales rounded to 16 bits");
      (declaration.*member).rounds_scales = gemm.rounds_scales;
      return;
    }
    const MatrixUnit& unit = find_unit(gemm.unit);
    check_unit(unit);
    const bool foreign = must_be_declared(unit, scheme_of(problem).value(), arch_);
    const bool rescaled = gemm.scaling == Scaling::BlockRescaled;
    if (foreign) {
      add_extra(unit.evidence == UnitEvidence::Declared
                    ? fmt::format("its own matrix unit {}", unit.name)
                    : fmt::format("the accumulator of {}, which {} does not have", unit.name, arch_));
    }
    if (rescaled) add_extra("a sum that stays in the matrix unit across scale blocks");
    // A layer's loader may round them, and a GEMM alone has none.
    const bool rounds_given_scales = gemm.rounds_scales && op_of(problem) == Op::Gemm;
    if (rounds_given_scales) add_extra("scales rounded to 16 bits");
    if (!foreign && !rescaled && !rounds_given_scales) return;
    declaration.*member = gemm;
    declaration.open.erase(field);
  }

  // True for a vendor's own.
  bool check_quantizer(const QuantizerUse& use, std::string_view key, const std::string& variant) {
    if (variant.empty()) return false;
    if (const auto objection = quantizer_objection(use, variant); objection && !legality.objection) {
      legality.objection = fmt::format("{} '{}' {}", key, variant, *objection);
    }
    const bool own = is_own_quantizer(use, variant);
    if (own) add_extra(fmt::format("its own quantizer {}", variant));
    return own;
  }

  void check_input(const Profile& profile, const QuantizerUse& use, ProfileField field,
                   std::string Profile::* member) {
    const std::string& variant = profile.*member;
    const bool wider = variant == "none" && (use.target.scaled() || field == ProfileField::ActQuant);
    if (profile.is_open(field)) return;
    if (wider) {
      add_extra("activations kept wider than the scheme");
    } else if (!use.target.scaled() || !check_quantizer(use, kProfileFieldNames.name(field), variant)) {
      return;
    }
    declaration.*member = variant;
    declaration.open.erase(field);
  }

  void check_extra(const Profile& profile, std::string_view key, std::string_view what,
                   std::optional<ExtraQuantization> Profile::* member) {
    const std::optional<ExtraQuantization>& extra = profile.*member;
    if (!extra) return;
    add_extra(fmt::format("{} quantized as {}", what, extra->scheme));
    const bool own = check_quantizer({find_scheme(extra->scheme).activations}, key, extra->variant);
    declaration.*member = {extra->scheme, own ? extra->variant : ""};
  }

  std::string_view arch_;
};

}  // namespace

Legality check_legal(const Profile& profile, const Problem& problem, std::string_view arch) {
  return Audit(profile, problem, arch).legality;
}

Profile required_declaration(const Profile& profile, const Problem& problem, std::string_view arch) {
  Audit audit(profile, problem, arch);
  if (!audit.legality.extras.empty()) audit.declaration.name = "declared";
  return audit.declaration;
}

bool is_known_architecture(std::string_view arch) { return find_device(arch) != kDevices.end(); }

bool is_on_device(const MatrixUnit& unit, std::string_view arch) {
  return !is_known_architecture(arch) || has_unit(*find_device(arch), unit);
}

bool must_be_declared(const MatrixUnit& unit, const Scheme& scheme, std::string_view arch) {
  const bool pairwise = unit.algorithm == UnitAlgorithm::Pairwise;
  if (fraction_bits(unit) >= kF32.mantissa_bits && !pairwise) return false;
  if (unit.evidence != UnitEvidence::Declared) return !is_on_device(unit, arch);
  // The verdicts allow for it only as far as they do for a unit that they know.
  return pairwise || rounds_down(unit) ||
         std::ranges::none_of(units_for(scheme), [&](const MatrixUnit* known) {
           return is_on_device(*known, arch) && fraction_bits(*known) <= fraction_bits(unit) &&
                  known->step <= unit.step;
         });
}

bool rounds_down(const MatrixUnit& unit) {
  return unit.term_rounding == UnitRounding::Down || unit.result_rounding == UnitRounding::Down ||
         unit.algorithm == UnitAlgorithm::RoundDown || unit.algorithm == UnitAlgorithm::RoundDownEvenOdd;
}

bool keeps_short_values(const Profile& profile, const Activation& activation) {
  return profile.gemm1.scaling != Scaling::BlockRescaled && profile.gemm2.scaling != Scaling::BlockRescaled &&
         formula_error(activation, profile.activation_arithmetic(kF32)) <= kSigmoidError;
}

std::string device_with(const MatrixUnit& unit) {
  const auto device = std::ranges::find_if(kDevices, [&](const Device& d) { return has_unit(d, unit); });
  return device == kDevices.end() ? "" : std::string(device->name);
}

int fraction_bits(const MatrixUnit& unit) {
  return unit.aligned_bits == 0 ? unit.result_bits : std::min(unit.aligned_bits, unit.result_bits);
}

}  // namespace moecheck
