#include "harness/diagnose/shrinker.h"

#include <algorithm>
#include <chrono>

#include "harness/backend/limits.h"
#include "harness/diagnose/shrink.h"

namespace moecheck {
namespace {

// After the first few, only failures of a new kind are shrunk.
constexpr int kFailuresAlwaysShrunk = 3;
constexpr int kMostFailuresShrunk = 8;
// Each costs a new worker, which for Python may take seconds to start.
constexpr int kMostCrashes = 6;
constexpr int kMostHangs = 2;

}  // namespace

bool Shrinker::takes(const Result& result) {
  if (seconds_spent_ >= kFailuresAlwaysShrunk * seconds_ || std::ssize(taken_) == kMostFailuresShrunk)
    return false;
  if (result.status() == Status::Timeout && hang_seconds_ > seconds_) return false;
  const bool is_new = std::ranges::none_of(taken_, [&](const Result& other) {
    return other.backend == result.backend && other.op == result.op &&
           is_same_kind(*other.failure(), *result.failure());
  });
  if (!is_new && (std::ssize(taken_) >= kFailuresAlwaysShrunk || result.status() != Status::Fail))
    return false;
  taken_.push_back(result);
  return true;
}

std::optional<ShrunkCase> Shrinker::shrink(Examiner& examiner, Backend& backend, const CaseLine& line,
                                           const Examination& failure) {
  if (!takes(failure.result)) return std::nullopt;
  const auto start = std::chrono::steady_clock::now();
  const auto elapsed = [&] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  std::optional<ShrunkCase> smallest;
  std::map<Status, int> seen;
  const auto attempt = [&](const CaseLine& candidate) {
    if (elapsed() >= seconds_ || seen[Status::Crash] == kMostCrashes || seen[Status::Timeout] == kMostHangs)
      return Attempt::GiveUp;
    Case test = generate(candidate);
    Examination examination = examiner.examine(backend, test, failure.result.tactic,
                                               failure.breach ? Properties::All : Properties::None);
    ++seen[examination.result.status()];
    const Failure* found = examination.result.failure();
    if (found == nullptr || !is_same_kind(*found, *failure.result.failure())) return Attempt::DoesNotFail;
    smallest = {std::move(test), std::move(examination.outputs)};
    return Attempt::Fails;
  };
  const BackendDescription& description = backend.description();
  const bool is_layer = line.op == Op::MoeLayer;
  shrink_line(line, is_layer ? multiples_of(description) : SizeMultiples(), attempt);
  seconds_spent_ += elapsed();
  return smallest;
}

}  // namespace moecheck
