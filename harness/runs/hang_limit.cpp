#include "harness/runs/hang_limit.h"

#include "reports/summary.h"

namespace moecheck {
namespace {

// The second is larger, so that one scheme that hangs does not cost the results of the others.
constexpr int64_t kMostHangsOfPart = 3;
constexpr int64_t kMostHangsOfBackend = 6;

std::pair<std::string, std::string> part_of(const Result& result) {
  return {subject_of(result), result.scheme.empty() ? result.op : result.scheme};
}

}  // namespace

void HangLimit::add(const Result& result) {
  const bool hung = result.status() == Status::Timeout;
  // An empty call that returns does not show that the kernel can.
  if (!hung && !result.outcome.is_conclusive()) return;
  for (int64_t* count : {&of_backend_[result.backend], &of_part_[part_of(result)]})
    *count = hung ? *count + 1 : 0;
}

std::optional<Unmet> HangLimit::verdict_on(const Result& blank) const {
  if (const auto all = of_backend_.find(blank.backend);
      all != of_backend_.end() && all->second >= kMostHangsOfBackend)
    return Unmet{UnmetKind::GaveUp, blank.backend, "", all->second};
  if (const auto part = of_part_.find(part_of(blank));
      part != of_part_.end() && part->second >= kMostHangsOfPart)
    return Unmet{UnmetKind::GaveUp, part->first.first, part->first.second, part->second};
  return std::nullopt;
}

}  // namespace moecheck
