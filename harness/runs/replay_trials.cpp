#include "harness/runs/replay_trials.h"

#include <algorithm>
#include <array>
#include <csignal>

namespace moecheck {
namespace {

// A new worker may take seconds to start. So after this time in all, only failures of a new kind are tried.
// One search for earlier cases may take as long again.
constexpr double kTrialSeconds = 30;

bool has_scheme_of(const SelectedCase& selected, const Case& test) {
  const std::optional<Scheme> own =
      selected.line ? selected.line->scheme : scheme_of(selected.loaded->problem);
  return own == scheme_of(test.problem);
}

// An operator or a scheduler ended the call, which might never have returned.
bool was_killed_from_outside(const Failure& failure) {
  using enum cause::ProcessEnding::How;
  const auto* death = std::get_if<cause::Death>(&failure.cause);
  if (death == nullptr) return false;
  const auto [how, number] = death->ending;
  return how == WithSupervisor || how == WithLauncher || (how == Killed && number == SIGKILL);
}

}  // namespace

bool ReplayTrials::takes(const Failure& failure) {
  // These could cost the whole time limit.
  if (failure.status() == Status::Timeout || was_killed_from_outside(failure)) return false;
  const bool is_new =
      std::ranges::none_of(kinds_tried_, [&](const Failure& other) { return is_same_kind(other, failure); });
  if (is_new) kinds_tried_.push_back(failure);
  return is_new || spent_.count() < kTrialSeconds;
}

bool ReplayTrials::fails_after(std::span<const SelectedCase> earlier, const Examine& examine,
                               const Case& test) {
  const auto start = std::chrono::steady_clock::now();
  backend_->restart();
  for (const SelectedCase& selected : earlier)
    examine(selected.line ? generate(*selected.line) : selected.loaded.value());
  const bool fails = examine(test).result.failed();
  spent_ += std::chrono::steady_clock::now() - start;
  return fails;
}

// The likely suspects come first: the last few cases, and those of the same scheme. What fails is then halved
// for as long as one half will do.
ReplayTrials::Finding ReplayTrials::find_earlier_cases(const Examine& examine, const Case& test) {
  const auto deadline = spent_ + std::chrono::duration<double>(kTrialSeconds);
  std::vector<SelectedCase> same_scheme;
  std::ranges::copy_if(history_, std::back_inserter(same_scheme),
                       [&](const SelectedCase& selected) { return has_scheme_of(selected, test); });
  const std::span<const SelectedCase> all = history_;
  std::span<const SelectedCase> found;
  for (const auto suspects :
       {all.last(std::min<size_t>(all.size(), 4)), std::span<const SelectedCase>(same_scheme), all}) {
    if (found.empty() && !suspects.empty() && spent_ < deadline && fails_after(suspects, examine, test))
      found = suspects;
  }
  while (found.size() > 1 && spent_ < deadline) {
    const std::array halves{found.subspan(found.size() / 2), found.first(found.size() / 2)};
    const auto* half =
        std::ranges::find_if(halves, [&](auto cases) { return fails_after(cases, examine, test); });
    if (half == halves.end()) break;
    found = *half;
  }
  return {found.empty() ? ReplayTrial::Passed : ReplayTrial::Failed, {found.begin(), found.end()}};
}

}  // namespace moecheck
