#include "harness/identify/choices.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "harness/identify/function_values.h"
#include "harness/identify/gemm_values.h"
#include "reference/layer/gemm_fields.h"
#include "reference/quantize/quantizer.h"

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

// Returns each profile with and without the step. Where the step is new, it comes last.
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
                 [](Profile& result, Combine combine) {
                   result.combine = combine;
                   if (combine != F32 && combine != F32Fma) result.sum_order = {};
                 });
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

Profiles input_values(const SearchSpace& space, const GemmSide& side, const Profile& profile,
                      Breadth breadth) {
  const CaseLine& line = space.line;
  const Quantization& target = line.scheme.activations;
  const std::string& current = profile.*side.quantizer;
  const bool of_h = side.quantizer == &Profile::act_quant;
  const size_t group_field = std::min(current.find("/group="), current.size());
  std::vector<std::string> names{""};
  if (target.scaled())
    names = shipped_quantizer_values(target, line.static_scales, current.substr(0, group_field),
                                     breadth > Breadth::Common);
  if (!space.declared) {
    if (target.scaled() && breadth > Breadth::Common)
      std::ranges::copy(odd_quantizer_values(target, line.static_scales), std::back_inserter(names));
    if (group_field < current.size()) {
      for (size_t i = 0, count = names.size(); i < count; ++i)
        names.push_back(names[i] + current.substr(group_field));
    }
    for (int64_t group = target.block_cols / 2;
         of_h && target.scale == &kF32 && group >= 32 && current != "none"; group /= 2)
      names.push_back(fmt::format("{}/group={}", current.substr(0, group_field), group));
    if (target.scaled() || of_h) names.emplace_back("none");
  }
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
    if (breadth <= Breadth::Common && target.element != &kE4m3) continue;
    for (const std::string& variant : legal_quantizers(target, false))
      extras.emplace_back(ExtraQuantization{scheme, variant});
  }
  return crossed({profile}, extras, [member](Profile& result, const auto& extra) { result.*member = extra; });
}

Profiles gemm_values(const SearchSpace& space, const GemmSide& side, const Profile& profile,
                     Breadth breadth) {
  const CaseLine& line = space.line;
  std::vector<GemmArithmetic> gemms = gemm_arithmetics(
      space, {operands_under(line.scheme, profile.*side.quantizer), side.depth, profile.*side.gemm}, breadth);
  // Kernels mostly compute both GEMMs alike.
  const GemmArithmetic& other_gemm = side.gemm == &Profile::gemm1 ? profile.gemm2 : profile.gemm1;
  if (std::ranges::count(gemms, other_gemm) == 0 &&
      find_unit(other_gemm.unit).evidence == UnitEvidence::Declared)
    gemms.push_back(other_gemm);
  std::ranges::stable_sort(gemms, {}, [&](const GemmArithmetic& gemm) {
    return std::tuple(gemm.narrow_splits, gemm.splits > 1,
                      gemm != profile.gemm1 || side.gemm == &Profile::gemm1);
  });
  const auto set = [&](Profile& result, const GemmArithmetic& gemm) { result.*side.gemm = gemm; };
  // A 16-bit unit rounds a wide h itself, and so hides whether the profile does.
  const bool wide_h =
      side.gemm == &Profile::gemm2 && profile.act_quant == "none" && breadth > Breadth::Common;
  Profiles profiles =
      crossed(wide_h ? with_roundings({profile}, {RoundingPoint::Act}) : Profiles{profile}, gemms, set);
  if (breadth == Breadth::Near && with_splits_of(profile.gemm1, {}) == with_splits_of(profile.gemm2, {})) {
    std::ranges::move(crossed({profile}, gemms,
                              [](Profile& result, const GemmArithmetic& gemm) {
                                result.gemm1.scaling = result.gemm2.scaling = gemm.scaling;
                              }),
                      std::inserter(profiles, profiles.begin()));
  }
  if (!has_row_scales(line.scheme) || breadth <= Breadth::Common) return profiles;
  // Split parts are scaled one by one, unless the epilogue takes the scales.
  Profile other = profile;
  if (std::erase_if(other.epilogue, is_scale_step) == 0)
    other.epilogue.insert(other.epilogue.begin(), EpilogueStep::ScaleProduct);
  std::erase_if(gemms, [](const GemmArithmetic& gemm) { return gemm.splits == 1; });
  std::ranges::move(crossed({other}, gemms, set), std::back_inserter(profiles));
  return profiles;
}

Profiles math_profiles(const CaseLine& line, const Profile& profile) {
  return crossed({profile}, math_values(line.activation, profile.act_math),
                 [](Profile& result, const ActivationMath& math) { result.act_math = math; });
}

// Returns the orders of torch's sum, of a shuffle among threads, and of tiles of slots. No two add `slots`
// terms alike.
std::vector<SumOrder> sum_orders(int64_t slots) {
  std::vector<SumOrder> orders;
  for (const int64_t run : {0, 4, 2, 8}) {
    const int64_t length = run == 0 ? slots : run;
    for (int64_t lanes = 1; run < slots && lanes < 2 * length && lanes <= 32; lanes *= 2) {
      for (const LaneMerge merge : {LaneMerge::InOrder, LaneMerge::Halves, LaneMerge::Pairs}) {
        if (lanes > 2 || merge == LaneMerge::InOrder) orders.push_back({run, lanes, merge});
      }
    }
  }
  return orders;
}

Profiles sum_order_values(const CaseLine& line, const Profile& profile) {
  if (line.unsummed || profile.combine == Combine::BySlot || profile.combine == Combine::ByExpert)
    return {profile};
  Profiles profiles;
  const bool products_are_rounded =
      profile.rounds(RoundingPoint::Weighted) || line.weight_on != WeightOn::Output || profile.weighs_act;
  for (const SumOrder& order : sum_orders(line.top_k())) {
    for (const auto& [combine, second_first] : {std::pair(Combine::F32, Columns::None),
                                                {Combine::F32Fma, Columns::None},
                                                {Combine::F32Fma, Columns::All},
                                                {Combine::F32Fma, Columns::Odd},
                                                {Combine::F32Fma, Columns::Even}}) {
      const bool has_second = order.lanes < (order.run == 0 ? line.top_k() : order.run);
      if ((combine == Combine::F32Fma && products_are_rounded) ||
          (second_first != Columns::None && !has_second))
        continue;
      Profile& value = profiles.emplace_back(profile);
      value.combine = combine;
      value.sum_order = order;
      value.sum_order.second_first = second_first;
      if (combine == Combine::F32Fma) std::erase(value.epilogue, EpilogueStep::RouterWeight);
    }
  }
  if (std::ranges::count(profiles, profile) == 0) profiles.insert(profiles.begin(), profile);
  return profiles;
}

// With the router weight on h, nothing rounds it or follows it.
Profiles weight_place_values(const CaseLine& line, const Profile& profile) {
  if (line.weight_on != WeightOn::Output || line.expert_bias) return {profile};
  Profile other = profile;
  other.weighs_act = !profile.weighs_act;
  if (other.rounds(RoundingPoint::Weighted)) other.round.insert(RoundingPoint::Gemm2);
  return profile.weighs_act ? Profiles{other, profile} : Profiles{profile, other};
}

// Whatever the backend declared stays, so many values become one.
Choice held_to(const Profile& declared, Choice choice) {
  choice.values = [declared, free_values = std::move(choice.values)](const Profile& profile,
                                                                     Breadth breadth) {
    Profiles values;
    std::set<Params::Entries> seen;
    for (const Profile& value : free_values(profile, breadth)) {
      Profile held = overlaid(value, declared);
      if (seen.insert(to_params(held).entries()).second) values.push_back(std::move(held));
    }
    return values;
  };
  return choice;
}

}  // namespace

Profile first_guess(const SearchSpace& space) {
  const CaseLine& line = space.line;
  Profile profile{.name = "identified",
                  .combine = Combine::F32,
                  .gemm1 = plain_gemm(),
                  .gemm2 = plain_gemm(),
                  .exact_shared_gate = line.shared == SharedExpert::Gated};
  if (line.scheme.activations.scaled())
    profile.x_quant = profile.act_quant =
        legal_quantizers(line.scheme.activations, line.static_scales).front();
  if (!space.declared) return profile;
  // Nothing prefers the device's own unit later on, where others give the same bits.
  const Scheme operands = operands_under(line.scheme, space.declared->x_quant);
  profile.gemm1 = gemm_arithmetics(space, {operands, line.hidden, plain_gemm()}, Breadth::Common).front();
  if (space.declared->act_quant == space.declared->x_quant) profile.gemm2 = profile.gemm1;
  return overlaid(profile, *space.declared);
}

std::vector<Choice> choices_for(const SearchSpace& space) {
  const CaseLine& line = space.line;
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
      {"order of the sum", {Sum, Dense, SumEdge}, [=](P p, Breadth) { return sum_order_values(line, p); }},
      {"weight_on", {Dense, Sum}, [=](P p, Breadth) { return weight_place_values(line, p); }},
      {"act_quant",
       {ActTies, Activation, Floors, Dense, Gemm2, Gemm2Edge},
       [=](P p, Breadth b) { return input_values(space, second, p, b); }},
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
       [=](P p, Breadth) { return math_profiles(line, p); }},
      {"x_quant",
       {XTies, Floors, Dense, Gemm1Edge},
       [=](P p, Breadth b) { return input_values(space, first, p, b); }},
      {"gemm1",
       {Gemm1, Dense, Gemm1Edge},
       [=](P p, Breadth b) { return gemm_values(space, first, p, b); },
       ExpertStep::First},
      {"gemm2",
       {Gemm2, Dense, Gemm2Edge},
       [=](P p, Breadth b) { return gemm_values(space, second, p, b); },
       ExpertStep::Second},
      {"epilogue", {Dense, Gemm2Edge, SumEdge, Gemm1Edge}, [=](P p, Breadth) {
         return epilogue_values(line, p);
       }}};
  if (line.shared == SharedExpert::Separate || line.shared == SharedExpert::Gated)
    choices.push_back(
        {"routed sum", {Confirmation}, [](P p, Breadth) { return with_roundings({p}, {Point::Routed}); }});
  if (line.routed_scale != 1) {
    choices.push_back({"routed_scale", {Confirmation}, [](P p, Breadth) {
                         return crossed(
                             {p}, std::array{ScaledValue::Sum, ScaledValue::RoundedSum, ScaledValue::Weight},
                             [](Profile& result, ScaledValue value) { result.routed_scale = value; });
                       }});
  }
  for (Choice& choice : choices) choice.probes.insert(choice.probes.end(), {Rivals, Hard});
  if (!space.declared) return choices;
  const Profile& declared = *space.declared;
  std::erase_if(choices, [&](const Choice& choice) {
    if (choice.gemm)
      return !declared.is_open(choice.gemm == ExpertStep::First ? ProfileField::Gemm1 : ProfileField::Gemm2);
    return (choice.name == "route_quant" && !declared.route_quant) ||
           (choice.name == "gemm1_quant" && !declared.gemm1_quant);
  });
  for (Choice& choice : choices) choice = held_to(declared, std::move(choice));
  return choices;
}

}  // namespace moecheck
