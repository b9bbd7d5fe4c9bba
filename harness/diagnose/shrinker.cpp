#include "harness/diagnose/shrinker.h"

#include <fmt/core.h>

#include <chrono>

#include "harness/diagnose/shrink.h"

namespace moecheck {
namespace {

// After the first few, only failures of a new kind are shrunk.
constexpr int kFailuresAlwaysShrunk = 3;
constexpr int kMostFailuresShrunk = 8;
// Each costs a new worker, which for Python may take seconds to start.
constexpr int kMostCrashes = 6;
constexpr int kMostHangs = 2;

// Equal for failures of one kind: the same verdict at the same stage, or the same complaint but for its
// numbers, and the plurals that go with them.
std::string kind_of(const Examination& examination) {
  const Result& result = examination.result;
  const std::optional<Breach>& breach = examination.breach;
  const std::optional<Mismatch>& mismatch = breach ? breach->mismatch : examination.judgement.mismatch;
  std::string detail = mismatch ? mismatch->stage : result.message.substr(0, result.message.find('\n'));
  if (!mismatch)
    std::erase_if(detail, [](char letter) { return letter < 'a' || letter > 'z' || letter == 's'; });
  return fmt::format("{} {} {} {}", name_of(result.status), result.verdict ? name_of(*result.verdict) : "",
                     breach ? breach->property : "", detail);
}

}  // namespace

bool Shrinker::takes(const Result& result, const std::string& kind) {
  if (seconds_spent_ >= kFailuresAlwaysShrunk * seconds_ || failures_taken_ == kMostFailuresShrunk)
    return false;
  if (result.status == Status::Timeout && hang_seconds_ > seconds_) return false;
  const bool is_new = kinds_taken_.insert(fmt::format("{} {} {}", result.backend, result.op, kind)).second;
  if (!is_new && (failures_taken_ >= kFailuresAlwaysShrunk || result.status != Status::Fail)) return false;
  ++failures_taken_;
  return true;
}

std::optional<ShrunkCase> Shrinker::shrink(Examiner& examiner, Backend& backend, const CaseLine& line,
                                           const Examination& failure) {
  const std::string kind = kind_of(failure);
  if (!takes(failure.result, kind)) return std::nullopt;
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
    ++seen[examination.result.status];
    if (kind_of(examination) != kind) return Attempt::DoesNotFail;
    smallest = {std::move(test), std::move(examination.outputs)};
    return Attempt::Fails;
  };
  const BackendDescription& description = backend.description();
  const bool is_layer = line.op == Op::MoeLayer;
  shrink_line(line,
              is_layer ? SizeMultiples{description.hidden_multiple, description.intermediate_multiple}
                       : SizeMultiples(),
              attempt);
  seconds_spent_ += elapsed();
  return smallest;
}

}  // namespace moecheck
