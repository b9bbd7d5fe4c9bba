#include "harness/judge/judge.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "cases/rank_split.h"
#include "harness/judge/judge_ranks.h"
#include "harness/judge/ops.h"
#include "harness/judge/row_screen.h"
#include "harness/verdicts/bit_exact.h"
#include "harness/verdicts/bound/bounded.h"
#include "harness/verdicts/lattice/lattice.h"
#include "harness/verdicts/legal/profiles.h"
#include "harness/verdicts/probe/probe.h"
#include "harness/verdicts/routing/valid_set.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/loader.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

bool shows_routing(const TensorMap& outputs) {
  return outputs.contains("topk_ids") && outputs.contains("topk_weights");
}

// Evenly spread tokens, and each expert's first and last, where offsets and tile edges go wrong.
std::vector<int64_t> sample_tokens(const Routing& routing, int64_t wanted) {
  const int64_t tokens = routing.ids.dim(0);
  std::set<int64_t> sample{0, tokens - 1};
  for (int64_t i = 0; i < wanted; ++i) sample.insert(i * tokens / wanted);
  std::map<int32_t, std::pair<int64_t, int64_t>> ends;
  const std::span<const int32_t> ids = routing.ids.values<int32_t>();
  for (int64_t route = 0; route < std::ssize(ids); ++route) {
    const int64_t token = route / routing.ids.dim(1);
    ends.try_emplace(ids[route], token, token).first->second.second = token;
  }
  for (const auto& [id, end] : ends) sample.insert({end.first, end.second});
  return {sample.begin(), sample.end()};
}

// Nothing where the case has every token compared.
std::optional<std::vector<int64_t>> sampled_tokens(const Submission& submission) {
  const Case& test = submission.test_case;
  if (!test.sampled_rows || *test.sampled_rows >= test.problem.find("x").dim(0)) return std::nullopt;
  std::vector<int64_t> sample = sample_tokens(submission.routing.value(), *test.sampled_rows);
  std::ranges::copy(suspect_tokens(submission, sample), std::back_inserter(sample));
  std::ranges::sort(sample);
  return sample;
}

void set_row(Routing& routing, int64_t token, const Routing& row) {
  std::ranges::copy(row.ids.bytes(), routing.ids[token].mutable_bytes().begin());
  std::ranges::copy(row.weights.bytes(), routing.weights[token].mutable_bytes().begin());
}

// Relative, so that the roundings of large outputs do not drown a route that only small ones show.
double relative_distance(const Tensor& a, const Tensor& b) {
  const std::vector<float> left = to_floats(a);
  const std::vector<float> right = to_floats(b);
  double sum = 0;
  for (size_t i = 0; i < left.size(); ++i) {
    const double size = std::fabs(double{left[i]}) + std::fabs(right[i]);
    if (size != 0) sum += std::fabs(double{left[i]} - right[i]) / size;
  }
  return sum;
}

// Where several sets are valid for a token, the one whose result lies nearest the backend's stands.
Routing nearest_routing(const Submission& submission, const ValidRoutings& valid, std::vector<int64_t> open) {
  Routing nearest{valid.reference().ids.clone(), valid.reference().weights.clone()};
  Routing trial{nearest.ids.clone(), nearest.weights.clone()};
  std::vector<double> distances(nearest.ids.dim(0), std::numeric_limits<double>::infinity());
  std::erase_if(open, [&](int64_t token) { return valid.unique(token); });
  for (size_t choice = 0; !open.empty(); ++choice) {
    for (const int64_t token : open) set_row(trial, token, valid.alternatives(token)[choice]);
    const Tensor out =
        run_layer(submission.test_case.problem, submission.profile, {.routing = trial, .tokens = open})
            .at("out");
    for (int64_t i = 0; i < std::ssize(open); ++i) {
      const double distance = relative_distance(out[i], submission.outputs.at("out")[open[i]]);
      if (!(distance < distances[open[i]])) continue;
      distances[open[i]] = distance;
      set_row(nearest, open[i], valid.alternatives(open[i])[choice]);
    }
    std::erase_if(open, [&](int64_t token) { return valid.alternatives(token).size() == choice + 1; });
  }
  return nearest;
}

void infer_hidden_routing(Submission& submission, const Router& router) {
  const ValidRoutings valid(submission.test_case.problem, router, submission.profile);
  std::vector<int64_t> tokens = submission.tokens.value_or(count_up(valid.reference().ids.dim(0)));
  std::erase_if(tokens, [&](int64_t token) { return valid.alternatives(token).empty(); });
  for (const int64_t token : tokens)
    submission.weight_error = std::max(submission.weight_error, valid.weight_error(token));
  submission.routing = nearest_routing(submission, valid, tokens);
  submission.tokens = std::move(tokens);
}

// Judges a layer whose profile leaves something open.
Judgement judge_open_layer(const Submission& submission) {
  if (submission.test_case.probe) {
    Judgement probed = judge_probe(submission);
    if (probed.status() != Status::Skipped) return probed;
  }
  return judge_lattice_first(submission, judge_bounded);
}

// Where the model has both orders, the one that was not declared is tried too.
Judgement judge_in_either_order(const Submission& submission) {
  Judgement declared = judge_open_layer(submission);
  const Case& test = submission.test_case;
  if (declared.status() != Status::Fail || !test.may_weigh_act || submission.profile.weighs_act)
    return declared;
  Profile profile = submission.profile;
  profile.weighs_act = true;
  if (check_legal(profile, test.problem, submission.arch).objection) return declared;
  Judgement other = judge_open_layer({test, submission.outputs, profile, submission.routing,
                                      submission.tokens, submission.weight_error, submission.arch});
  return other.status() == Status::Pass ? other : declared;
}

Judgement judge_layer(Submission submission) {
  const Case& test = submission.test_case;
  const LayerSpec& spec = layer_spec(test.problem);
  const int64_t tokens = test.problem.find("x").dim(0);
  if (tokens == 0) return {Passed(Verdict::Property, {}, "an empty call returned")};

  const bool hidden = spec.router && !shows_routing(submission.outputs);
  if (spec.router && !hidden) {
    Judgement routing = judge_routing(test.problem, *spec.router, submission.outputs, submission.profile);
    if (routing.status() == Status::Fail) return routing;
  }
  submission.routing = routing_behind(test.problem, submission.outputs);
  if (!submission.tokens) submission.tokens = sampled_tokens(submission);
  // Without the backend's own weights, no profile fixes the bits.
  if (hidden) infer_hidden_routing(submission, *spec.router);
  if (submission.tokens && submission.tokens->empty())
    return {Skipped{"no token's routing can be told from outside; show topk_ids and topk_weights"}};
  if (!hidden && is_complete(submission.profile, test.problem)) return judge_bit_exact(submission);
  return judge_in_either_order(submission);
}

}  // namespace

Routing routing_behind(const Problem& problem, const TensorMap& outputs) {
  const LayerSpec& spec = layer_spec(problem);
  if (spec.router && shows_routing(outputs)) return {outputs.at("topk_ids"), outputs.at("topk_weights")};
  return layer_routing(spec, problem);
}

std::vector<int64_t> compared_tokens(const Case& test, const TensorMap& outputs, const Profile& profile,
                                     const std::string& arch) {
  const Submission submission{.test_case = test,
                              .outputs = outputs,
                              .profile = profile,
                              .routing = routing_behind(test.problem, outputs),
                              .arch = arch};
  return sampled_tokens(submission).value_or(count_up(test.problem.find("x").dim(0)));
}

Judgement judge(const Case& test, const TensorMap& outputs, const Profile& profile, const std::string& arch,
                std::optional<std::vector<int64_t>> tokens) {
  if (const auto objection = check_legal(profile, test.problem, arch).objection) {
    return {Failure{.kind = FailureKind::BadProfile, .cause = cause::BadProfile{true, *objection}}};
  }
  if (requantizes_weights(test.problem, profile)) {
    Case loaded = test;
    loaded.problem = as_loaded(test.problem, profile);
    return judge(loaded, outputs, after_loading(profile), arch, std::move(tokens));
  }
  if (!tokens && rank_count(test.problem) > 0) return judge_ranks(test, outputs, profile, arch);
  Submission submission{.test_case = test, .outputs = outputs, .profile = profile, .arch = arch};
  switch (op_of(test.problem)) {
    case Op::MoeLayer:
      submission.tokens = std::move(tokens);
      return judge_layer(submission);
    case Op::Route:
      return judge_routing(test.problem, router_of(test.problem).value(), outputs, profile);
    default:
      return judge_op(submission);
  }
}

}  // namespace moecheck
