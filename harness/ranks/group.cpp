#include "harness/ranks/group.h"

#include <fmt/core.h>

#include <algorithm>

#include "cases/rank_split.h"
#include "cases/tokens.h"
#include "harness/backend/available_memory.h"
#include "harness/backend/call_failed.h"
#include "harness/backend/shared_weights.h"
#include "harness/backend/worker.h"
#include "harness/ranks/merge.h"
#include "harness/ranks/rank_set.h"

namespace moecheck {
namespace {

// The whole layer, the ranks' parts of it, and the backend's own copy.
constexpr double kCopiesOfWeights = 3;

bool all_passed(const std::vector<RankEnding>& ranks) {
  return std::ranges::all_of(ranks, [](const RankEnding& rank) { return rank.completion.ok(); });
}

template <typename Answer>
Answer ended_as(const Completion& completion, Answer answer = {}) {
  static_cast<Completion&>(answer) = completion;
  return answer;
}

Tensor out_of_rank(const Case& whole, const Tensor& out, int64_t rank) {
  return outputs_of_rank(whole.problem, {{"out", out}}, rank).at("out");
}

// Ranks on unlike devices may have used the matrix units of any of them.
void describe_devices(const RankSet& set, int64_t ranks, DeviceDescription& device) {
  std::vector<std::string> names;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const DeviceDescription& own = set.description(rank).device;
    if (std::ranges::count(names, own.name) == 0) names.push_back(own.name);
    if (own.arch != device.arch) device.arch.clear();
    device.graphs &= own.graphs;
    device.streams &= own.streams;
  }
  device.name = join(names, " + ");
}

}  // namespace

RankGroup::RankGroup(BackendLocation location, std::shared_ptr<WeightCache> weights, BackendOptions options)
    : location_(std::move(location)),
      weights_(std::move(weights)),
      options_(std::move(options)),
      description_{.spec = location_.spec, .name = location_.spec} {
  const Completion started = start();
  if (ranks_) description_ = ranks_->description(0);
  if (started.ok()) {
    describe_devices(*ranks_, options_.ranks, description_.device);
    return;
  }
  drop_ranks();
  description_.availability = started.is(Status::Unsupported) ? Availability::NoDevice : Availability::Broken;
  description_.problem = started.message();
}

RankGroup::~RankGroup() = default;

Completion RankGroup::start() {
  try {
    ranks_ = std::make_unique<RankSet>(location_, options_);
  } catch (const CallFailed& failure) {
    return {failure.outcome()};
  }
  return all_passed(ranks_->opening()) ? Completion() : (origin_ = find_origin(ranks_->opening())).completion;
}

void RankGroup::drop_ranks() {
  if (ranks_) ranks_->kill();
  ranks_.reset();
}

Completion RankGroup::ask(const Case* test, Coupling coupling, const RankRequest& request) {
  if (description_.availability != Availability::Ready)
    return {Skipped{"the backend cannot start: " + description_.problem}};
  if (const Completion started = ranks_ ? Completion() : start(); !started.ok()) {
    drop_ranks();
    return {failure_to_restart(*started.setback)};
  }
  std::vector<Case> parts(options_.ranks);
  for (int64_t rank = 0; test != nullptr && rank < options_.ranks; ++rank)
    parts[rank] = given_to_rank(weights_->reuse(*test), rank);
  std::vector<RankEnding> ranks;
  try {
    ranks = ranks_->on_all_ranks(
        [&](Backend& backend, int64_t rank) { return request(backend, parts[rank], rank); });
  } catch (...) {
    drop_ranks();
    throw;
  }
  // A call may show that the ranks use accelerators that they did not declare.
  if (description_.device.host && !ranks_->description(0).device.host) {
    description_.device = ranks_->description(0).device;
    describe_devices(*ranks_, options_.ranks, description_.device);
  }
  if (all_passed(ranks)) return {};

  for (int64_t rank = 0; test != nullptr && rank < options_.ranks; ++rank)
    ranks[rank].tokens = token_count(parts[rank].problem);
  origin_ = find_origin(ranks);
  const auto declined = [](const RankEnding& rank) { return !rank.completion.ok() && !rank.stranded; };
  const bool in_step = coupling == Coupling::Alone || std::ranges::all_of(ranks, declined);
  if (origin_.completion.failure() != nullptr || !in_step || !ranks_->is_connected()) drop_ranks();
  return origin_.completion;
}

template <typename Answer, typename Call>
Completion RankGroup::call(const Case& test, const std::string& tactic, std::vector<Answer>& answers,
                           Call call_rank) {
  answers.resize(options_.ranks);
  if (Completion accepted = accept(test, tactic); !accepted.ok()) return accepted;
  // Where there is room, each expert is made once, and not again for each rank that the reference judges.
  const bool is_made = weights_->reuse(test).problem.experts != test.problem.experts;
  if (!is_made && !test.weights_id.empty() &&
      fits_in_memory(static_cast<int64_t>(kCopiesOfWeights * expert_bytes(test.problem)))) {
    try {
      weights_->get(test, std::string(kCanonical));
    } catch (const CallFailed& failure) {
      return {failure.outcome()};
    }
  }
  return ask(&test, Coupling::Together, [&](Backend& backend, const Case& own, int64_t rank) -> Completion {
    return answers[rank] = call_rank(backend, own, rank);
  });
}

OfferedTactics RankGroup::tactics_for(const Case& test) {
  std::vector<OfferedTactics> answers(options_.ranks);
  const Completion ended =
      ask(&test, Coupling::Alone, [&](Backend& backend, const Case& own, int64_t rank) -> Completion {
        return answers[rank] = backend.tactics_for(own);
      });
  OfferedTactics common = answers.front();
  for (const OfferedTactics& answer : answers) keep_common(common.names, answer.names);
  if (ended.ok() && common.names.empty()) return {{Unsupported{"its ranks have no tactic in common"}}};
  return ended_as(ended, common);
}

Acceptance RankGroup::accept(const Case& test, const std::string& tactic) {
  if (rank_count(test.problem) != options_.ranks)
    return ended_as<Acceptance>(
        {Unsupported{fmt::format("the case is not one for {} ranks", options_.ranks)}});
  std::vector<Acceptance> answers(options_.ranks);
  const Completion ended =
      ask(&test, Coupling::Alone, [&](Backend& backend, const Case& own, int64_t rank) -> Completion {
        return answers[rank] = backend.accept(own, tactic);
      });
  return ended_as(ended, merge_acceptances(answers));
}

RunResult RankGroup::run(const Case& test, const std::string& tactic, const RunOptions& options) {
  std::vector<RunResult> answers;
  const Completion ended = call(
      test, tactic, answers,
      [&](Backend& backend, const Case& own, int64_t /*rank*/) { return backend.run(own, tactic, options); });
  return ended_as(ended, merge_runs(test.problem, answers));
}

Timing RankGroup::time(const Case& test, const std::string& tactic, const TimingOptions& options) {
  std::vector<Timing> answers;
  const Completion ended = call(test, tactic, answers, [&](Backend& backend, const Case& own, int64_t rank) {
    TimingOptions own_options = options;
    if (options.expected_out) own_options.expected_out = out_of_rank(test, options.expected_out, rank);
    return backend.time(own, tactic, own_options);
  });
  if (!ended.is(Status::Unsupported) || !options.graph || !description_.device.graphs)
    return ended_as(ended, merge_timings(test.problem, answers));
  TimingOptions eager = options;
  eager.graph = false;
  Timing timing = time(test, tactic, eager);
  timing.note += (timing.note.empty() ? "" : "; ") + ended.message();
  return timing;
}

Repeats RankGroup::repeat(const Case& test, const std::string& tactic, const Tensor& expected_out,
                          int64_t calls) {
  std::vector<Repeats> answers;
  const Completion ended = call(test, tactic, answers, [&](Backend& backend, const Case& own, int64_t rank) {
    return backend.repeat(own, tactic, out_of_rank(test, expected_out, rank), calls);
  });
  return ended_as(ended, ended.ok() ? merge_repeats(test.problem, answers) : Repeats());
}

void RankGroup::restart() { drop_ranks(); }

Ceilings RankGroup::ceilings() {
  std::vector<Ceilings> answers(options_.ranks);
  const Completion ended = ask(nullptr, Coupling::Together,
                               [&](Backend& backend, const Case& /*none*/, int64_t rank) -> Completion {
                                 return answers[rank] = backend.ceilings();
                               });
  return ended_as(ended, Ceilings{.values = merge_ceilings(answers)});
}

std::map<std::string, std::string> RankGroup::loaded_code() {
  if (!ranks_) return {};
  std::vector<std::map<std::string, std::string>> answers(options_.ranks);
  ask(nullptr, Coupling::Alone, [&](Backend& backend, const Case& /*none*/, int64_t rank) {
    answers[rank] = backend.loaded_code();
    return Completion();
  });
  if (ranks_ && !ranks_->is_connected()) drop_ranks();
  for (auto& answer : answers) answers.front().insert(answer.begin(), answer.end());
  return answers.front();
}

Completion RankGroup::capture(const Case& test, const std::string& tactic, const RunOptions& options) {
  std::vector<Completion> answers;
  return call(test, tactic, answers, [&](Backend& backend, const Case& own, int64_t /*rank*/) {
    return backend.capture(own, tactic, options);
  });
}

RunResult RankGroup::replay(const Case& test) {
  std::vector<RunResult> answers(options_.ranks);
  const Completion ended =
      ask(&test, Coupling::Together, [&](Backend& backend, const Case& own, int64_t rank) -> Completion {
        return answers[rank] = backend.replay(own);
      });
  return ended_as(ended, merge_runs(test.problem, answers));
}

Completion RankGroup::release_graph() {
  if (!ranks_) return {};
  return ask(nullptr, Coupling::Together, [](Backend& backend, const Case& /*none*/, int64_t /*rank*/) {
    return backend.release_graph();
  });
}

std::unique_ptr<Backend> start_backend(BackendLocation location, std::shared_ptr<WeightCache> weights,
                                       BackendOptions options) {
  if (options.ranks > 0)
    return std::make_unique<RankGroup>(std::move(location), std::move(weights), std::move(options));
  return std::make_unique<WorkerClient>(std::move(location), std::move(weights), std::move(options));
}

}  // namespace moecheck
