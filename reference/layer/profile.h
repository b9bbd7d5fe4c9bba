// How a kernel computes: everything that decides its bits, as plain data. docs/profiles.md explains the
// fields.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "reference/functions/activation.h"
#include "reference/gemm/gemm.h"

namespace moecheck {

// Places where a value may be rounded to the layer's dtype.
enum class RoundingPoint : uint8_t {
  Weight,
  Gemm1,
  Bias,
  ActSteps,
  ActFn,
  Act,
  Gemm2,
  Weighted,
  Routed,
  Out,
  Rank
};
inline constexpr EnumNames<RoundingPoint, 11> kRoundingPointNames{
    "rounding point",
    {"weight", "gemm1", "bias", "act_steps", "act_fn", "act", "gemm2", "weighted", "routed", "out", "rank"}};

enum class Combine : uint8_t { Exact, F32, F32Fma, BySlot, ByExpert, F32ByExpert };
inline constexpr EnumNames<Combine, 6> kCombineNames{
    "combine", {"exact", "f32", "f32_fma", "by_slot", "by_expert", "f32_by_expert"}};

// How the lanes of a parallel sum are added up.
enum class LaneMerge : uint8_t { InOrder, Halves, Pairs };
inline constexpr EnumNames<LaneMerge, 3> kLaneMergeNames{"merge", {"in_order", "halves", "pairs"}};

enum class Columns : uint8_t { None, All, Odd, Even };
inline constexpr EnumNames<Columns, 4> kColumnsNames{"second_first", {"none", "all", "odd", "even"}};

// The order of an fp32 sum over slots. The default is one after the other.
struct SumOrder {
  int64_t run = 0;    // slots that are summed by themselves before they join the total; 0: all
  int64_t lanes = 1;  // the slots of a run are dealt to so many sums in turn
  LaneMerge merge = LaneMerge::InOrder;
  // In these columns, each lane starts with its second term, so that the first product is the fused one.
  Columns second_first = Columns::None;

  bool operator==(const SumOrder&) const = default;
};

enum class EpilogueStep : uint8_t { ActivationScale, WeightScale, ScaleProduct, Bias, RouterWeight };
inline constexpr EnumNames<EpilogueStep, 5> kEpilogueStepNames{"epilogue step",
                                                               {"sa", "sw", "sa*sw", "bias", "w"}};

// What a layer's routed_scale multiplies.
enum class ScaledValue : uint8_t { Weight, Sum, RoundedSum };
inline constexpr EnumNames<ScaledValue, 3> kScaledValueNames{"routed_scale",
                                                             {"weight", "sum", "rounded_sum"}};

// What a partial profile may leave undeclared. Gemm1 and Gemm2 stand for a GEMM's unit, interval and scaling.
enum class ProfileField : uint8_t { Round, Combine, Gemm1, Gemm2, Epilogue, XQuant, ActQuant, ActMath };
inline constexpr EnumNames<ProfileField, 8> kProfileFieldNames{
    "profile field", {"round", "combine", "gemm1", "gemm2", "epilogue", "x_quant", "act_quant", "act_math"}};

// A quantization that the scheme does not ask for: as the activations of `scheme`, by `variant`.
struct ExtraQuantization {
  std::string scheme;
  std::string variant;  // empty: open
  bool operator==(const ExtraQuantization&) const = default;
};

// How a separate shared expert computes where its scheme is not that of the routed experts.
struct SharedArithmetic {
  GemmArithmetic gemm;
  std::string x_quant;
  std::string act_quant;
  bool operator==(const SharedArithmetic&) const = default;
};

// This `w_quant` is no quantizer. It turns INT4 weights into FP8, as vLLM's CUTLASS W4A8 does: a row's group
// scales become e4m3 under a scale of the row and are divided by 8, and each code times its scale is rounded
// to e4m3.
inline constexpr const char* kFp8Table = "fp8_table";

// The default value is the profile `exact`.
struct Profile {
  std::string name = "exact";
  std::set<RoundingPoint> round = {RoundingPoint::Out};
  Combine combine = Combine::Exact;
  SumOrder sum_order;  // of Combine::F32 and F32Fma
  GemmArithmetic gemm1;
  GemmArithmetic gemm2;
  std::vector<EpilogueStep> epilogue;
  // Quantizer variants. Empty: the scheme's default; "none": kept wider than the scheme.
  std::string x_quant;
  std::string act_quant;
  std::string w_quant;         // by which a loader quantizes the weights anew; empty: it does not
  std::string dispatch_quant;  // of tokens that travel in FP8; empty: DeepEP's
  ActivationMath act_math;
  std::optional<ExtraQuantization> gemm1_quant;
  std::optional<ExtraQuantization> route_quant;
  std::optional<ScaledValue> routed_scale;  // open if absent, and the reference then scales the sum
  bool weighs_act = false;        // a router weight that the layer has on the output multiplies h instead
  bool bias_bf16 = false;         // the routing bias is cast to bf16
  bool exact_shared_gate = true;  // else how the shared expert's gate is computed is open
  // Where the layer has such a part, these leave it open unless they are given.
  std::optional<SharedArithmetic> shared;
  std::optional<GemmArithmetic> latent;  // of both projections
  bool latent_norm_divides = false;      // by the root, which is correctly rounded to fp32
  bool zero_experts_last = false;        // they join an fp32 sum after all routes, each by one fma

  // Undeclared fields. They hold exact's values, so the reference can still run, but its bits bind nobody.
  std::set<ProfileField> open;

  bool rounds(RoundingPoint point) const { return round.contains(point); }
  bool is_open(ProfileField field) const { return open.contains(field); }
  // Whether the sum over routes multiplies by the router weight itself, without rounding the product.
  bool sum_takes_weight() const {
    return (combine == Combine::Exact || combine == Combine::F32Fma) && !rounds(RoundingPoint::Weighted);
  }
  ActivationArithmetic activation_arithmetic(const Format& dtype) const {
    return {act_math, &dtype, rounds(RoundingPoint::ActFn), rounds(RoundingPoint::ActSteps)};
  }
  bool operator==(const Profile&) const = default;
};

// Declares nothing: every field is open.
Profile open_profile();

// `found`, but with whatever `declared` states. Open only where both are.
Profile overlaid(Profile found, const Profile& declared);

// Fields that `params` does not give are open. Unknown keys and values are refused.
Profile profile_from_params(const Params& params);
Params to_params(const Profile& profile);

}  // namespace moecheck
