#include "harness/identify/choices.h"

#include <algorithm>
#include <set>

#include "harness/verdicts/legal/profiles.h"
#include "reference/core/error.h"
#include "reference/gemm/plan.h"
#include "reference/quantize/quantizer.h"
#include "reference/quantize/variant.h"

namespace moecheck {
namespace {

using Profiles = std::vector<Profile>;
using Epilogue = std::vector<EpilogueStep>;

GemmArithmetic plain_gemm() { return {"f32_fma", 0, Scaling::None}; }

// Each profile with each of `values`, as `set` puts it there.
template <typename Values, typename Set>
Profiles crossed(const Profiles& profiles, const Values& values, const Set& set) {
  Profiles result;
  for (const Profile& profile : profiles) {
    for (const auto& value : values) set(result.emplace_back(profile), value);
  }
  return result;
}

Profiles with_roundings(Profiles profiles, const std::vector<RoundingPoint>& points) {
  for (const RoundingPoint point : points) {
    profiles = crossed(profiles, std::array{false, true}, [point](Profile& profile, bool rounds) {
      profile.round.erase(point);
      if (rounds) profile.round.insert(point);
    });
  }
  return profiles;
}

// With and without the step. Where it is new, it comes last.
Profiles with_step(const Profiles& profiles, EpilogueStep step) {
  return crossed(profiles, std::array{false, true}, [step](Profile& profile, bool named) {
    if (!named) std::erase(profile.epilogue, step);
    if (named && std::ranges::count(profile.epilogue, step) == 0) profile.epilogue.push_back(step);
  });
}

bool is_scale_step(EpilogueStep step) {
  return step != EpilogueStep::Bias && step != EpilogueStep::RouterWeight;
}
bool has_row_scales(const Scheme& scheme) {
  return scheme.weights.global_scale || (scheme.weights.scaled() && !scheme.weights.blocked());
}

Profiles sum_values(const CaseLine& line, const Profile& profile) {
  using enum RoundingPoint;
  Profiles profiles = with_roundings({profile}, {Weight, Gemm2, Weighted});
  if (line.expert_bias) profiles = with_step(with_roundings(profiles, {Bias}), EpilogueStep::Bias);
  profiles = with_step(profiles, EpilogueStep::RouterWeight);
  using enum Combine;
  return crossed(profiles, std::array{F32, BySlot, ByExpert, F32Fma, F32ByExpert, Exact},
                 [](Profile& result, Combine combine) { result.combine = combine; });
}

// Without the step, and with it in each place.
std::vector<Epilogue> placed(const std::vector<Epilogue>& epilogues, EpilogueStep step) {
  std::vector<Epilogue> result;
  for (const Epilogue& epilogue : epilogues) {
    result.push_back(epilogue);
    for (auto place = std::ssize(epilogue); place >= 0; --place) {
      Epilogue& longer = result.emplace_back(epilogue);
      longer.insert(longer.begin() + place, step);
    }
  }
  return result;
}

// Exact scaling ignores the epilogue's scales, so trying those takes a GEMM that leaves them to it.
Profiles with_open_scales(const Scheme& scheme, const Profile& profile) {
  Profile other = profile;
  for (GemmArithmetic* gemm : {&other.gemm1, &other.gemm2}) {
    if (has_row_scales(scheme) && gemm->scaling == Scaling::Exact) gemm->scaling = Scaling::Tensor;
  }
  return other == profile ? Profiles{profile} : Profiles{profile, other};
}

Profiles epilogue_values(const CaseLine& line, const Profile& profile) {
  using enum EpilogueStep;
  std::vector<Epilogue> epilogues{{}};
  if (has_row_scales(line.scheme))
    epilogues = {{}, {ScaleProduct}, {ActivationScale, WeightScale}, {WeightScale, ActivationScale}};
  if (line.expert_bias) epilogues = placed(epilogues, Bias);
  Profiles profiles = crossed(with_open_scales(line.scheme, profile), placed(epilogues, RouterWeight),
                              [](Profile& result, const Epilogue& steps) {
                                // A router weight that joins or leaves the epilogue takes its rounding along.
                                const bool joins = std::ranges::count(steps, RouterWeight) >
                                                   std::ranges::count(result.epilogue, RouterWeight);
                                if (joins && result.rounds(RoundingPoint::Weighted))
                                  result.round.insert(RoundingPoint::Gemm2);
                                result.epilogue = steps;
                              });
  if (line.expert_bias) profiles = with_roundings(profiles, {RoundingPoint::Bias});
  // Scales that the epilogue does not name are left to each GEMM.
  for (const auto gemm : {&Profile::gemm1, &Profile::gemm2}) {
    const Scaling scaling = (profile.*gemm).scaling;
    if (!has_row_scales(line.scheme) || line.scheme.weights.blocked() || scaling == Scaling::Exact) continue;
    for (size_t i = 0, count = profiles.size(); i < count; ++i) {
      if (std::ranges::any_of(profiles[i].epilogue, is_scale_step)) continue;
      Profile other = profiles[i];
      (other.*gemm).scaling = scaling == Scaling::Row ? Scaling::Tensor : Scaling::Row;
      profiles.push_back(std::move(other));
    }
  }
  return profiles;
}

// The legal variants, and with Breadth::All their near relatives, legal or not.
std::vector<std::string> quantizer_values(const Quantization& target, bool static_scale, Breadth breadth) {
  std::vector<std::string> names = legal_quantizers(target, static_scale);
  if (breadth == Breadth::Common) return names;
  const std::vector<std::string> legal = names;
  for (const QuantizerVariant& variant : quantizer_variants()) {
    if (variant.family == quantizer_family(target, static_scale)) names.emplace_back(variant.name);
  }
  for (const char* change : {"/round=away", "/round=even", "/apply=divide", "/apply=reciprocal",
                             "/amax_floor=1e-6", "/amax_floor=1e-4", "/round=truncate"}) {
    for (const std::string& name : legal) names.push_back(name + change);
  }
  std::vector<QuantizerFields> seen;
  std::erase_if(names, [&](const std::string& name) {
    seen.push_back(parse_quantizer(name, target));
    return std::ranges::count(seen, seen.back()) > 1;
  });
  return names;
}

Scheme operands_under(Scheme scheme, const std::string& quantizer) {
  if (quantizer == "none") scheme.activations = {scheme.dtype};
  return scheme;
}

// The input of one GEMM.
struct GemmSide {
  std::string Profile::* quantizer;
  GemmArithmetic Profile::* gemm;
  int64_t depth;
};

Profiles input_values(const CaseLine& line, const GemmSide& side, const Profile& profile, Breadth breadth) {
  const Quantization& target = line.scheme.activations;
  std::vector<std::string> names{""};
  if (target.scaled()) names = quantizer_values(target, line.static_scales, breadth);
  if (target.scaled() || side.quantizer == &Profile::act_quant) names.emplace_back("none");
  return crossed({profile}, names, [&](Profile& result, const std::string& name) {
    result.*side.quantizer = name;
    if (!accepts(result.*side.gemm, operands_under(line.scheme, name))) result.*side.gemm = plain_gemm();
  });
}

Profiles extra_values(std::optional<ExtraQuantization> Profile::* member, int64_t width,
                      const Profile& profile, Breadth breadth) {
  std::vector<std::optional<ExtraQuantization>> extras{std::nullopt};
  for (const char* scheme : {"fp8_block", "mxfp8", "fp8_channel", "int8", "mxfp4"}) {
    const Quantization target = find_scheme(scheme).activations;
    if (target.blocked() && width % target.block_cols != 0) continue;
    if (breadth == Breadth::Common && target.element != &kE4m3) continue;
    for (const std::string& variant : legal_quantizers(target, false))
      extras.emplace_back(ExtraQuantization{scheme, variant});
  }
  return crossed({profile}, extras, [member](Profile& result, const auto& extra) { result.*member = extra; });
}

std::vector<Scaling> scaling_values(const Scheme& scheme) {
  using enum Scaling;
  if (!scheme.weights.scaled()) return {None, Exact};
  if (!scheme.weights.blocked()) return {Tensor, Row, Exact};
  std::vector<Scaling> scalings;
  for (size_t i = 0; i < kScalingNames.names.size(); ++i) {
    const auto scaling = static_cast<Scaling>(i);
    if (scaling != Exact && scaling != Tensor && scaling != Row) scalings.push_back(scaling);
  }
  scalings.push_back(Exact);
  return scalings;
}

// The device's own units for these operands, then software, then the rest.
std::vector<const MatrixUnit*> plausible_units(const Scheme& operands, const std::string& arch) {
  std::vector<const MatrixUnit*> units = units_for(operands);
  std::ranges::stable_sort(units, {}, [&](const MatrixUnit* unit) {
    if (!is_on_device(*unit, arch)) return 3;
    if (unit->software()) return 1;
    return unit->takes(*operands.activations.element) ? 0 : 2;
  });
  return units;
}

// Where a GEMM of this depth is cut. Nothing if the arithmetic cannot take its operands.
std::optional<std::vector<int64_t>> cuts_of(const GemmArithmetic& gemm, const Scheme& operands,
                                            int64_t depth) {
  const auto outline = [depth](const Quantization& side) {
    return Matrix{.format = side.element,
                  .cols = depth,
                  .scale_format = side.blocked() ? side.scale : nullptr,
                  .block_cols = side.block_cols};
  };
  if (!accepts(gemm, operands)) return std::nullopt;
  try {
    const GemmPlan plan =
        make_plan(outline(operands.activations), outline(operands.weights), gemm, *operands.dtype);
    std::vector<int64_t> cuts{gemm.narrow_splits ? 1 : 0};
    for (const Piece& piece : plan.pieces) cuts.push_back(piece.ends_part ? -piece.end : piece.end);
    return cuts;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// Negative: with 16-bit adds.
std::vector<int64_t> split_values(Breadth breadth, int64_t depth) {
  constexpr int64_t kShortestPart = 8;
  if (breadth == Breadth::Common) return {1};
  std::vector<int64_t> splits{1, 2, 3, 4, 8, -2, -4, -8};
  for (int64_t count = 3; breadth == Breadth::AnySplit && count <= depth / kShortestPart; ++count) {
    if (ceil_div(depth, count) < ceil_div(depth, count - 1)) splits.insert(splits.end(), {count, -count});
  }
  return splits;
}

void add_cuts(GemmArithmetic gemm, const Scheme& operands, int64_t depth, Breadth breadth,
              std::vector<GemmArithmetic>& gemms) {
  std::set<std::vector<int64_t>> seen;
  for (const int64_t interval : {0, 128, 64, 32, 256, 512}) {
    gemm.interval = interval;
    for (const int64_t splits : split_values(breadth, depth)) {
      gemm.splits = std::abs(splits);
      gemm.narrow_splits = splits < 0;
      const auto cuts = cuts_of(gemm, operands, depth);
      if (cuts && seen.insert(*cuts).second) gemms.push_back(gemm);
      if (!cuts) break;
    }
  }
}

Profiles gemm_values(const CaseLine& line, const std::string& arch, const GemmSide& side,
                     const Profile& profile, Breadth breadth) {
  const Scheme operands = operands_under(line.scheme, profile.*side.quantizer);
  std::vector<GemmArithmetic> gemms;
  for (const MatrixUnit* unit : plausible_units(operands, arch)) {
    for (const Scaling scaling : scaling_values(operands))
      add_cuts({std::string(unit->name), 0, scaling}, operands, side.depth, breadth, gemms);
  }
  std::ranges::stable_sort(gemms, {}, [&](const GemmArithmetic& gemm) {
    return std::tuple(gemm.narrow_splits, gemm.splits > 1,
                      gemm != profile.gemm1 || side.gemm == &Profile::gemm1);
  });
  const auto set = [&](Profile& result, const GemmArithmetic& gemm) { result.*side.gemm = gemm; };
  // A 16-bit unit rounds a wide h itself, and so hides whether the profile does.
  const bool wide_h =
      side.gemm == &Profile::gemm2 && profile.act_quant == "none" && breadth != Breadth::Common;
  Profiles profiles =
      crossed(wide_h ? with_roundings({profile}, {RoundingPoint::Act}) : Profiles{profile}, gemms, set);
  if (!has_row_scales(line.scheme) || breadth == Breadth::Common) return profiles;
  // Split parts are scaled one by one, unless the epilogue takes the scales.
  Profile other = profile;
  if (std::erase_if(other.epilogue, is_scale_step) == 0)
    other.epilogue.insert(other.epilogue.begin(), EpilogueStep::ScaleProduct);
  std::erase_if(gemms, [](const GemmArithmetic& gemm) { return gemm.splits == 1; });
  std::ranges::move(crossed({other}, gemms, set), std::back_inserter(profiles));
  return profiles;
}

Profiles math_values(const CaseLine& line, const Profile& profile) {
  const ActivationKind kind = line.activation.kind;
  if (kind != ActivationKind::Silu && kind != ActivationKind::SiluStep) return {profile};
  using enum ActivationMath;
  return crossed({profile}, std::array{Correct, Divide, Sigmoid, Tanh},
                 [](Profile& result, ActivationMath math) { result.act_math = math; });
}

}  // namespace

Profile first_guess(const CaseLine& line) {
  Profile profile{.name = "identified",
                  .combine = Combine::F32,
                  .gemm1 = plain_gemm(),
                  .gemm2 = plain_gemm(),
                  .exact_shared_gate = line.shared == SharedExpert::Gated};
  if (line.scheme.activations.scaled())
    profile.x_quant = profile.act_quant =
        legal_quantizers(line.scheme.activations, line.static_scales).front();
  return profile;
}

std::vector<Choice> choices_for(const CaseLine& line, const std::string& arch) {
  using enum ProbeKind;
  using Point = RoundingPoint;
  using P = const Profile&;
  const GemmSide first{&Profile::x_quant, &Profile::gemm1, line.hidden};
  const GemmSide second{&Profile::act_quant, &Profile::gemm2, line.intermediate};
  const int64_t z_width = line.intermediate * (line.activation.gated ? 2 : 1);
  std::vector<Choice> choices{
      {"route_quant",
       {Sum, Floors, Dense, ActTies, Gemm2Edge, SumEdge},
       [=](P p, Breadth b) { return extra_values(&Profile::route_quant, line.hidden, p, b); }},
      {"final sum", {Sum, Dense, SumEdge}, [=](P p, Breadth) { return sum_values(line, p); }},
      {"act_quant",
       {ActTies, Activation, Floors, Dense, Gemm2, Gemm2Edge},
       [=](P p, Breadth b) { return input_values(line, second, p, b); }},
      {"gemm1_quant",
       {Activation, ActTies, Floors, Dense, Gemm1Edge},
       [=](P p, Breadth b) { return extra_values(&Profile::gemm1_quant, z_width, p, b); }},
      {"activation roundings",
       {Activation, Dense, Table},
       [=](P p, Breadth) {
         return with_roundings({p}, {Point::Gemm1, Point::ActSteps, Point::ActFn, Point::Act});
       }},
      {"act_math",
       {Activation, ActivationEdge, Table, Gemm1Edge},
       [=](P p, Breadth) { return math_values(line, p); }},
      {"x_quant",
       {XTies, Floors, Dense, Gemm1Edge},
       [=](P p, Breadth b) { return input_values(line, first, p, b); }},
      {"gemm1",
       {Gemm1, Dense, Gemm1Edge},
       [=](P p, Breadth b) { return gemm_values(line, arch, first, p, b); },
       ExpertStep::First},
      {"gemm2",
       {Gemm2, Dense, Gemm2Edge},
       [=](P p, Breadth b) { return gemm_values(line, arch, second, p, b); },
       ExpertStep::Second},
      {"epilogue", {Dense, Gemm2Edge, SumEdge, Gemm1Edge}, [=](P p, Breadth) {
         return epilogue_values(line, p);
       }}};
  if (line.shared == SharedExpert::Separate || line.shared == SharedExpert::Gated)
    choices.push_back(
        {"routed sum", {Confirmation}, [](P p, Breadth) { return with_roundings({p}, {Point::Routed}); }});
  for (Choice& choice : choices) choice.probes.insert(choice.probes.end(), {Rivals, Hard});
  return choices;
}

}  // namespace moecheck
