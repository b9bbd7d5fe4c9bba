#include "harness/verdicts/routing/valid_set.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "harness/verdicts/compare.h"
#include "harness/verdicts/routing/bounds.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/routing/router_inputs.h"

namespace moecheck {
namespace {

using valid_set::Ranges;
using valid_set::Reading;
using Ids = std::vector<int64_t>;

// Far above what rounding the logits does to a weight, and far below what one more rival does.
constexpr double kMostMixerError = 1.0 / 16;

Router as_declared(Router router, const Profile& profile) {
  if (profile.bias_bf16) router.bias_dtype = &kBf16;
  return router;
}

Ids sorted(Ids ids) {
  std::ranges::sort(ids);
  return ids;
}

Ids difference(const Ids& from, const Ids& without) {
  Ids rest;
  std::ranges::set_difference(sorted(from), sorted(without), std::back_inserter(rest));
  return rest;
}

// The reference's routing of a problem, with the bounds around it.
struct RoutingModel {
  RoutingModel(const Problem& problem, const Router& declared)
      : router(declared),
        bounds(problem, router),
        reference(route(router, bounds.logits(), problem)),
        expert_scale(problem.find("expert_scale")),
        hashed(problem.find("tid2eid")) {}

  int64_t tokens() const { return bounds.logits().dim(0); }
  int64_t experts() const { return bounds.logits().dim(1); }
  bool is_padding(int64_t token) const { return token >= routed_tokens(router, tokens()); }
  Ids reference_ids(int64_t token) const { return to_integers(reference.ids[token].slice(0, router.top_k)); }

  // One row: the reference's weights, had it chosen these experts. A hash table forces the choice.
  Routing weigh(int64_t token, const Ids& ids) const {
    Problem forced{.inputs = {{"input_ids", Tensor(DType::I64, {1})}},
                   .weights = {{"tid2eid", Tensor::from_values(DType::I64, {1, router.top_k}, ids)}}};
    if (expert_scale) forced.weights["expert_scale"] = expert_scale;
    return route(router, bounds.logits().slice(token, token + 1), forced);
  }

  Router router;
  valid_set::RouterBounds bounds;
  Routing reference;
  Tensor expert_scale;
  bool hashed;
};

// The stages stand in the order in which they are computed, so that the first wrong one is reported.
enum class RoutingStage : uint8_t { Logits, Choice, Weights };
constexpr EnumNames<RoutingStage, 3> kStageNames{"stage", {"logits", "topk_ids", "topk_weights"}};

using Flaw = cause::WrongRouting::Flaw;

struct Fault {
  RoutingStage stage = RoutingStage::Choice;
  cause::WrongRouting what;
  std::vector<int64_t> columns;
  std::vector<float> expected;  // one for each of those
};
using Finding = std::optional<Fault>;

Finding if_wrong(Fault fault) { return fault.columns.empty() ? Finding() : Finding(std::move(fault)); }

class TokenJudge {
 public:
  TokenJudge(const RoutingModel& model, const TensorMap& outputs, int64_t token)
      : model_(model),
        token_(token),
        top_k_(model.router.top_k),
        slots_(to_integers(outputs.at("topk_ids")[token])),
        ids_(slots_.begin(), slots_.begin() + top_k_),
        weights_(to_floats(outputs.at("topk_weights")[token])) {
    if (outputs.contains("logits")) logits_ = to_floats(outputs.at("logits")[token]);
  }

  Finding judge() const {
    if (model_.is_padding(token_)) return check_fixed_ids(0, Flaw::Padding);
    std::vector<Reading> readings = model_.bounds.readings(token_);
    if (Finding fault = check_logits(readings)) return fault;
    if (Finding fault = check_fixed_ids(top_k_, Flaw::SharedSlots)) return fault;
    if (Finding fault = check_well_formed()) return fault;
    if (readings.empty()) return std::nullopt;

    if (!model_.hashed) {
      std::erase_if(readings, [&](const Reading& reading) {
        return !valid_set::is_valid_set(model_.router, reading.choices, ids_);
      });
    }
    if (readings.empty()) return wrong_set(Flaw::NoTie);
    Finding nearest;
    for (const Reading& reading : readings) {
      Finding fault = check_weights(reading);
      if (!fault) return fault;
      if (!nearest || fault->columns.size() < nearest->columns.size()) nearest = std::move(fault);
    }
    return nearest;
  }

 private:
  Finding check_logits(const std::vector<Reading>& readings) const {
    Fault fault{.stage = RoutingStage::Logits};
    const Tensor expected = model_.bounds.logits()[token_];
    for (int64_t e = 0; e < std::ssize(logits_) && !readings.empty(); ++e) {
      const float logit = expected.values<float>()[e];
      const auto allows = [&](const Reading& reading) { return reading.logits[e].holds(logits_[e]); };
      if (std::isnan(logit) || std::ranges::any_of(readings, allows)) continue;
      if (fault.columns.empty()) fault.what = {Flaw::Logit, token_, e, logits_[e], logit, logit};
      fault.columns.push_back(e);
      fault.expected.push_back(logit);
    }
    return if_wrong(std::move(fault));
  }

  Finding check_fixed_ids(int64_t first_slot, Flaw flaw) const {
    Fault fault{.what = {flaw, token_}};
    const Ids expected = to_integers(model_.reference.ids[token_]);
    for (int64_t slot = first_slot; slot < std::ssize(slots_); ++slot) {
      if (slots_[slot] == expected[slot]) continue;
      fault.columns.push_back(slot);
      fault.expected.push_back(static_cast<float>(expected[slot]));
    }
    return if_wrong(std::move(fault));
  }

  Finding check_well_formed() const {
    const Ids ids = sorted(ids_);
    if (model_.hashed) {
      return ids == sorted(model_.reference_ids(token_)) ? Finding() : wrong_set(Flaw::Hashed);
    }
    if (ids.front() < 0 || ids.back() >= model_.experts()) return wrong_set(Flaw::OutOfRange);
    if (std::ranges::adjacent_find(ids) != ids.end()) return wrong_set(Flaw::Repeated);
    return std::nullopt;
  }

  // Blames the slots whose ids the reference lacks, each beside one of the reference's that is missing.
  Finding wrong_set(Flaw flaw) const {
    const Ids expected = model_.reference_ids(token_);
    const Ids missing = difference(expected, ids_);
    Fault fault{.what = {.flaw = flaw,
                         .token = token_,
                         .expert = model_.experts() - 1,
                         .chosen = difference(ids_, expected),
                         .missing = missing}};
    std::multiset<int64_t> unmatched(expected.begin(), expected.end());
    for (int64_t slot = 0; slot < top_k_; ++slot) {
      if (unmatched.extract(ids_[slot])) continue;
      fault.expected.push_back(static_cast<float>(missing[fault.columns.size()]));
      fault.columns.push_back(slot);
    }
    return fault;
  }

  Finding check_weights(const Reading& reading) const {
    Ranges ranges = model_.bounds.weights(reading, ids_);
    ranges.resize(slots_.size(), {model_.router.shared_weight, model_.router.shared_weight});
    Fault fault{.stage = RoutingStage::Weights};
    for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
      if (!model_.bounds.allows_weight(ranges[slot], slots_[slot], weights_[slot]))
        fault.columns.push_back(slot);
    }
    if (fault.columns.empty()) return std::nullopt;
    const std::vector<float> expected = to_floats(model_.weigh(token_, ids_).weights);
    for (const int64_t slot : fault.columns) fault.expected.push_back(expected[slot]);
    const int64_t first = fault.columns.front();
    fault.what = {Flaw::Weight,      token_, slots_[first], weights_[first], ranges[first].low,
                  ranges[first].high};
    return fault;
  }

  const RoutingModel& model_;
  int64_t token_;
  int64_t top_k_;
  Ids slots_;
  Ids ids_;  // without the shared slots
  std::vector<float> weights_;
  std::vector<float> logits_;
};

std::vector<Finding> judge_tokens(const RoutingModel& model, const TensorMap& outputs) {
  std::vector<Finding> findings(model.tokens());
  parallel_for(model.tokens(),
               [&](int64_t token) { findings[token] = TokenJudge(model, outputs, token).judge(); });
  return findings;
}

std::optional<RoutingStage> first_wrong_stage(const std::vector<Finding>& findings) {
  std::optional<RoutingStage> first;
  for (const Finding& fault : findings) {
    if (fault && (!first || fault->stage < *first)) first = fault->stage;
  }
  return first;
}

// Elements that are not at fault are their own expected values.
Mismatch routing_mismatch(RoutingStage stage, const std::vector<Finding>& findings,
                          const TensorMap& outputs) {
  const Tensor& output = outputs.at(kStageNames.name(stage));
  const Ids ids = stage == RoutingStage::Choice ? to_integers(output) : Ids();
  Mismatch mismatch{.stage = kStageNames.name(stage), .wrong = Tensor(DType::U8, output.shape())};
  mismatch.actual =
      f32_tensor(output.shape(), stage == RoutingStage::Choice ? std::vector<float>(ids.begin(), ids.end())
                                                               : to_floats(output));
  mismatch.expected = mismatch.actual.clone();
  for (int64_t token = 0; token < std::ssize(findings); ++token) {
    const Finding& fault = findings[token];
    if (!fault || fault->stage != stage) continue;
    for (size_t i = 0; i < fault->columns.size(); ++i) {
      const int64_t index = token * output.dim(1) + fault->columns[i];
      mismatch.wrong.mutable_values<uint8_t>()[index] = 1;
      mismatch.expected.mutable_values<float>()[index] = fault->expected[i];
    }
  }
  return mismatch;
}

std::optional<Failure> malformed(const RoutingModel& model, const TensorMap& outputs) {
  for (const std::string_view name : kStageNames.names) {
    const Tensor output = find_tensor(outputs, name);
    const bool is_logits = name == "logits";
    const Shape& shape = is_logits ? model.bounds.logits().shape() : model.reference.ids.shape();
    if (output ? output.shape() != shape : !is_logits)
      return Failure{.kind = FailureKind::MalformedOutput, .tensor = std::string(name)};
  }
  return std::nullopt;
}

// The reference's set first. None if they are too many, or if the token is not finite.
std::vector<Ids> all_valid_sets(const RoutingModel& model, int64_t token,
                                const std::vector<Reading>& readings) {
  if (readings.empty()) return {};
  const Ids reference = model.reference_ids(token);
  if (model.hashed) return {reference};
  std::set<Ids> others;
  for (const Reading& reading : readings) {
    const std::vector<Ids> sets = valid_set::valid_sets(model.router, reading.choices);
    if (sets.empty()) return {};
    others.insert(sets.begin(), sets.end());
  }
  others.erase(sorted(reference));
  std::vector<Ids> sets{reference};
  sets.insert(sets.end(), others.begin(), others.end());
  return sets;
}

// A weight that is negligible beside the token's largest is measured against that share of it instead.
double relative_error(const Ranges& ranges, std::span<const float> weights) {
  constexpr double kNegligibleShare = 0x1p-16;
  constexpr double kNegligibleWeight = 0x1p-40;
  double floor = kNegligibleWeight;
  for (size_t i = 0; i < ranges.size(); ++i) floor = std::max(floor, std::abs(weights[i]) * kNegligibleShare);
  double largest = 0;
  for (size_t i = 0; i < ranges.size(); ++i) {
    const double weight = weights[i];
    if (!std::isfinite(weight)) return valid_set::kInfinity;
    const double error = std::max(ranges[i].high - weight, weight - ranges[i].low);
    largest = std::max(largest, error / std::max(std::abs(weight), floor));
  }
  return largest;
}

}  // namespace

Judgement judge_routing(const Problem& problem, const Router& router, const TensorMap& outputs,
                        const Profile& profile) {
  const RoutingModel model(problem, as_declared(router, profile));
  if (std::optional<Failure> failure = malformed(model, outputs)) {
    failure->verdict = Verdict::ValidSet;
    return {std::move(*failure)};
  }
  const Evidence evidence{model.tokens(), 2 * model.reference.ids.size()};
  const std::vector<Finding> findings = judge_tokens(model, outputs);
  const std::optional<RoutingStage> stage = first_wrong_stage(findings);
  if (!stage) return passed(Verdict::ValidSet, evidence);

  const auto is_at_stage = [&](const Finding& fault) { return fault && fault->stage == stage; };
  cause::WrongRouting wrong = std::ranges::find_if(findings, is_at_stage)->value().what;
  wrong.fits_bf16_bias =
      stage == RoutingStage::Choice && problem.find("bias") && model.router.bias_dtype == &kF32 &&
      !first_wrong_stage(judge_tokens({problem, as_declared(router, {.bias_bf16 = true})}, outputs));
  return failed({.kind = FailureKind::WrongValues, .cause = std::move(wrong), .verdict = Verdict::ValidSet},
                routing_mismatch(*stage, findings, outputs), evidence);
}

ValidRoutings::ValidRoutings(const Problem& problem, const Router& router, const Profile& profile) {
  const RoutingModel model(problem, as_declared(router, profile));
  reference_ = model.reference;
  tokens_.resize(model.tokens());
  parallel_for(model.tokens(), [&](int64_t index) {
    Token& token = tokens_[index];
    if (model.is_padding(index)) {
      token.sets = {{reference_.ids.slice(index, index + 1), reference_.weights.slice(index, index + 1)}};
      return;
    }
    const std::vector<Reading> readings = model.bounds.readings(index);
    for (const Ids& ids : all_valid_sets(model, index, readings)) {
      token.sets.push_back(model.weigh(index, ids));
      for (const Reading& reading : readings) {
        const double error =
            relative_error(model.bounds.weights(reading, ids), token.sets.back().weights.values<float>());
        token.weight_error = std::max(token.weight_error, error);
      }
    }
    // The verdict has one weight_error for all tokens, which a token at the edge of a margin must not widen.
    const bool is_at_margin = router.score == Score::SparseMixer && token.weight_error > kMostMixerError;
    if (!std::isfinite(token.weight_error) || is_at_margin) token = {};
  });
}

}  // namespace moecheck
