#include "harness/diagnose/recurrence.h"

#include <algorithm>

#include "harness/properties/checker.h"
#include "harness/properties/soak.h"
#include "reference/exchange/kernel_form.h"

namespace moecheck {
namespace {

// A fault that strikes half of the calls gets through so many once in 256 times.
constexpr int kCallsToFindARightOne = 8;
constexpr int kCallsOfOtherOps = 32;
constexpr int kMostSoaks = 3;
// Of a sampled case, the call that passed may be wrong in rows that were not compared. Another then takes its
// place.
std::optional<Recurrence> soak_layer(Examiner& examiner, Backend& backend, const Case& test,
                                     const Examination& passed) {
  Tensor right = passed.outputs.at("out");
  for (int attempt = 0; attempt < kMostSoaks; ++attempt) {
    const Repeats repeats = soak(backend, test, passed.result.tactic, right);
    if (!repeats.ok()) break;
    const Drift& drift = repeats.drift;
    const Recurrence clean{0, std::ssize(drift.distances)};
    if (drift.largest() == 0) return clean;
    const std::vector<int64_t> rows = farthest_rows(right, drift.farthest);
    const auto is_wrong = [&](const Tensor& out) {
      return examiner.judge_again(passed, test, {{"out", out}}, rows).status() == Status::Fail;
    };
    if (!is_wrong(right))
      return passed.result.deterministic || is_wrong(drift.farthest) ? count_wrong(drift) : clean;
    right = drift.farthest;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Recurrence> measure_recurrence(Examiner& examiner, Backend& backend, const Case& test,
                                             const Examination& failed) {
  if (!is_about_values(failed.result.failure()->kind)) return std::nullopt;
  const Case& call = failed.breach ? failed.breach->test : test;
  const auto call_again = [&] {
    return examiner.examine(backend, call, failed.result.tactic, Properties::None);
  };
  std::string wrong_bits = failed.breach ? "" : failed.result.output_hash;
  for (int wrong = 0; wrong < kCallsToFindARightOne; ++wrong) {
    const Examination again = call_again();
    if (again.result.failed()) {
      // A race seldom goes wrong in the same way twice running, let alone three times.
      if (wrong > 0 && again.result.output_hash == wrong_bits) break;
      wrong_bits = again.result.output_hash;
      continue;
    }
    if (again.result.status() != Status::Pass || again.outputs.empty()) break;
    std::optional<Recurrence> found = Recurrence{0, 0};
    const bool soaks = writes_plain_out(call.problem);
    if (soaks) found = soak_layer(examiner, backend, call, again);
    for (; !soaks && found->calls < kCallsOfOtherOps; ++found->calls)
      found->wrong += call_again().result.failed() ? 1 : 0;
    return found ? std::optional(Recurrence{found->wrong + wrong, found->calls + wrong + 1}) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace moecheck
