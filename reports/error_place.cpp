#include "reports/error_place.h"

namespace moecheck {

IndexSet index_set(const std::set<int64_t>& members) {
  constexpr size_t kMostRunsListed = 4;
  if (members.empty()) return {};
  IndexSet set{std::ssize(members), *members.begin(), *members.rbegin()};
  for (const int64_t member : members) {
    if (set.runs.empty() || set.runs.back().second + 1 != member) set.runs.emplace_back(member, member);
    set.runs.back().second = member;
  }
  if (set.runs.size() > kMostRunsListed) set.runs.clear();
  return set;
}

}  // namespace moecheck
