#include "harness/verdicts/valid_set.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "harness/verdicts/valid_set_bounds.h"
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

Router as_declared(Router router, const Profile& profile) {
  if (profile.bias_bf16) router.bias_dtype = &kBf16;
  return router;
}

Ids sorted(Ids ids) {
  std::ranges::sort(ids);
  return ids;
}

std::string list_of(const Ids& ids) {
  std::vector<std::string> items;
  for (const int64_t id : ids) items.push_back(std::to_string(id));
  return items.empty() ? "none" : join(items, ", ");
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
        hashed(problem.find("tid2eid")) {}

  int64_t tokens() const { return bounds.logits().dim(0); }
  int64_t experts() const { return bounds.logits().dim(1); }
  bool is_padding(int64_t token) const { return token >= routed_tokens(router, tokens()); }
  Ids reference_ids(int64_t token) const { return to_integers(reference.ids[token].slice(0, router.top_k)); }

  // One row: the reference's weights, had it chosen these experts. A hash table forces the choice.
  Routing weigh(int64_t token, const Ids& ids) const {
    const Problem forced{.inputs = {{"input_ids", Tensor(DType::I64, {1})}},
                         .weights = {{"tid2eid", Tensor::from_values(DType::I64, {1, router.top_k}, ids)}}};
    return route(router, bounds.logits().slice(token, token + 1), forced);
  }

  Router router;
  valid_set::RouterBounds bounds;
  Routing reference;
  bool hashed;
};

// In the order in which they are computed, so that the first wrong one is reported.
enum class Stage : uint8_t { Logits, Choice, Weights };
constexpr EnumNames<Stage, 3> kStageNames{"stage", {"logits", "topk_ids", "topk_weights"}};

struct Fault {
  Stage stage = Stage::Choice;
  std::string what;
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
    if (model_.is_padding(token_)) return check_fixed_ids(0, "it is padding, so its ids must be -1");
    std::vector<Reading> readings = model_.bounds.readings(token_);
    if (Finding fault = check_logits(readings)) return fault;
    if (Finding fault = check_fixed_ids(top_k_, "its shared slots hold the wrong ids")) return fault;
    if (Finding fault = check_well_formed()) return fault;
    if (readings.empty()) return std::nullopt;

    if (!model_.hashed) {
      std::erase_if(readings, [&](const Reading& reading) {
        return !valid_set::is_valid_set(model_.router, reading.choices, ids_);
      });
    }
    if (readings.empty()) return wrong_set("no near-tie explains it");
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
    Fault fault{.stage = Stage::Logits};
    const Tensor expected = model_.bounds.logits()[token_];
    for (int64_t e = 0; e < std::ssize(logits_) && !readings.empty(); ++e) {
      const float logit = expected.values<float>()[e];
      const auto allows = [&](const Reading& reading) { return reading.logits[e].holds(logits_[e]); };
      if (std::isnan(logit) || std::ranges::any_of(readings, allows)) continue;
      if (fault.what.empty())
        fault.what = fmt::format("expert {}'s logit is {}, not {}", e, logits_[e], logit);
      fault.columns.push_back(e);
      fault.expected.push_back(logit);
    }
    return if_wrong(std::move(fault));
  }

  Finding check_fixed_ids(int64_t first_slot, std::string what) const {
    Fault fault{.what = std::move(what)};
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
      return ids == sorted(model_.reference_ids(token_)) ? Finding() : wrong_set("tid2eid fixes them");
    }
    if (ids.front() < 0 || ids.back() >= model_.experts()) {
      return wrong_set(fmt::format("ids must be from 0 to {}", model_.experts() - 1));
    }
    if (std::ranges::adjacent_find(ids) != ids.end()) return wrong_set("ids must be distinct");
    return std::nullopt;
  }

  // Blames the slots whose ids the reference lacks, each beside one of the reference's that is missing.
  Finding wrong_set(std::string_view why) const {
    const Ids expected = model_.reference_ids(token_);
    const Ids missing = difference(expected, ids_);
    Fault fault{.what = fmt::format("it has experts {} in place of {}; {}",
                                    list_of(difference(ids_, expected)), list_of(missing), why)};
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
    Fault fault{.stage = Stage::Weights};
    for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
      if (!model_.bounds.allows_weight(ranges[slot], weights_[slot])) fault.columns.push_back(slot);
    }
    if (fault.columns.empty()) return std::nullopt;
    const std::vector<float> expected = to_floats(model_.weigh(token_, ids_).weights);
    for (const int64_t slot : fault.columns) fault.expected.push_back(expected[slot]);
    const int64_t first = fault.columns.front();
    fault.what = fmt::format("expert {}'s weight is {}, but legal ones run from {:.8g} to {:.8g}",
                             slots_[first], weights_[first], ranges[first].low, ranges[first].high);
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

std::optional<Stage> first_wrong_stage(const std::vector<Finding>& findings) {
  std::optional<Stage> first;
  for (const Finding& fault : findings) {
    if (fault && (!first || fault->stage < *first)) first = fault->stage;
  }
  return first;
}

// Elements that are not at fault are their own expected values.
void describe_failure(Stage stage, const std::vector<Finding>& findings, const TensorMap& outputs,
                      Judgement& judgement) {
  const Tensor& output = outputs.at(kStageNames.name(stage));
  const Ids ids = stage == Stage::Choice ? to_integers(output) : Ids();
  Mismatch mismatch{.stage = kStageNames.name(stage), .wrong = Tensor(DType::U8, output.shape())};
  mismatch.actual =
      f32_tensor(output.shape(),
                 stage == Stage::Choice ? std::vector<float>(ids.begin(), ids.end()) : to_floats(output));
  mismatch.expected = mismatch.actual.clone();
  int64_t count = 0;
  std::string first;
  for (int64_t token = 0; token < std::ssize(findings); ++token) {
    const Finding& fault = findings[token];
    if (!fault || fault->stage != stage) continue;
    if (count++ == 0) first = fmt::format("token {}: {}", token, fault->what);
    for (size_t i = 0; i < fault->columns.size(); ++i) {
      const int64_t index = token * output.dim(1) + fault->columns[i];
      mismatch.wrong.mutable_values<uint8_t>()[index] = 1;
      mismatch.expected.mutable_values<float>()[index] = fault->expected[i];
    }
  }
  judgement.message =
      fmt::format("{} wrong in {} of {} tokens; {}", mismatch.stage, count, findings.size(), first);
  judgement.mismatch = std::move(mismatch);
}

// Says what is wrong with the form of the outputs, if anything is.
std::string malformed(const RoutingModel& model, const TensorMap& outputs) {
  for (const std::string_view name : kStageNames.names) {
    const Tensor output = find_tensor(outputs, name);
    const bool is_logits = name == "logits";
    const Shape& shape = is_logits ? model.bounds.logits().shape() : model.reference.ids.shape();
    if (!output && !is_logits) return fmt::format("the backend gave no {}", name);
    if (output && output.shape() != shape) {
      return fmt::format("{} has shape {}, not {}", name, to_string(output.shape()), to_string(shape));
    }
  }
  return "";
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
  Judgement judgement{
      .status = Status::Fail, .verdict = Verdict::ValidSet, .message = malformed(model, outputs)};
  if (!judgement.message.empty()) return judgement;
  judgement.rows_checked = model.tokens();
  judgement.elements_checked = 2 * model.reference.ids.size();

  const std::vector<Finding> findings = judge_tokens(model, outputs);
  const std::optional<Stage> stage = first_wrong_stage(findings);
  if (!stage) {
    judgement.status = Status::Pass;
    return judgement;
  }
  describe_failure(*stage, findings, outputs, judgement);
  if (stage == Stage::Choice && problem.find("bias") && model.router.bias_dtype == &kF32 &&
      !first_wrong_stage(judge_tokens({problem, as_declared(router, {.bias_bf16 = true})}, outputs))) {
    judgement.message +=
        ". All fit a bias rounded to bf16; if that is meant, declare bias_dtype bf16 in the profile";
  }
  return judgement;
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
    if (!std::isfinite(token.weight_error)) token = {};
  });
}

}  // namespace moecheck
