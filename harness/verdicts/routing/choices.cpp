// Which sets of experts a router can pick when each choice value may lie anywhere in its range.
#include <algorithm>
#include <set>

#include "harness/verdicts/routing/bounds.h"

namespace moecheck::valid_set {
namespace {

using Sets = std::vector<std::vector<int64_t>>;

constexpr size_t kMostSets = 32;
constexpr int kMostCombinations = 1024;

double mask_value(const Router& router) { return router.mask == GroupMask::Zero ? 0 : -kInfinity; }
int64_t kept_groups(const Router& router) { return router.n_group > 1 ? router.topk_group : 1; }

// The end that has `rank` ends above it, or -inf if there are too few.
double nth_largest(std::span<const Range> ranges, double Range::* end, size_t rank) {
  if (rank >= ranges.size()) return -kInfinity;
  std::vector<double> ends;
  for (const Range& range : ranges) ends.push_back(range.*end);
  std::ranges::nth_element(ends, ends.begin() + static_cast<int64_t>(rank), std::greater());
  return ends[rank];
}

Ranges group_scores(const Router& router, const Ranges& choices) {
  const size_t size = choices.size() / router.n_group;
  const bool two = router.n_group > 1 && router.group_score == GroupScore::Top2;
  Ranges scores;
  for (int64_t g = 0; g < router.n_group; ++g) {
    const auto score = [&](double Range::* end) {
      const auto group = std::span(choices).subspan(g * size, size);
      return nth_largest(group, end, 0) + (two ? nth_largest(group, end, 1) : 0);
    };
    const double low = score(&Range::low);
    const double high = score(&Range::high);
    scores.push_back(
        {std::min<double>(low, round_to(kF32, low)), std::max<double>(high, round_to(kF32, high))});
  }
  return scores;
}

struct GroupOptions {
  bool keep = true;
  bool drop = true;
};

// What may become of each group, if the chosen experts are to reach `bar` and the others are not to pass it.
std::vector<GroupOptions> group_options(const Router& router, const Ranges& choices,
                                        const std::vector<bool>& chosen, double bar) {
  const double masked = mask_value(router);
  std::vector<GroupOptions> options(router.n_group);
  for (size_t e = 0; e < choices.size(); ++e) {
    GroupOptions& group = options[e / (choices.size() / router.n_group)];
    group.keep &= chosen[e] ? choices[e].high >= bar : choices[e].low <= bar;
    group.drop &= chosen[e] ? masked >= bar : masked <= bar;
  }
  return options;
}

// Whether exactly `count` groups can be kept, all reaching `bar`, while no other passes it.
bool can_keep(const std::vector<GroupOptions>& options, const Ranges& scores, double bar, int64_t count) {
  int64_t fewest = 0;
  int64_t most = 0;
  for (size_t g = 0; g < scores.size(); ++g) {
    const bool keep = options[g].keep && scores[g].high >= bar;
    const bool drop = options[g].drop && scores[g].low <= bar;
    if (!keep && !drop) return false;
    fewest += drop ? 0 : 1;
    most += keep ? 1 : 0;
  }
  return fewest <= count && count <= most;
}

// Every set of `count` that can be the largest; none if they are too many.
Sets top_sets(const Ranges& values, int64_t count) {
  const double least_chosen = nth_largest(values, &Range::low, count - 1);
  const double most_left = nth_largest(values, &Range::high, count);
  std::vector<int64_t> certain;
  std::vector<int64_t> open;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (values[i].high >= least_chosen) (values[i].low > most_left ? certain : open).push_back(i);
  }
  std::vector<uint8_t> taken(open.size());
  std::fill_n(taken.begin(), count - std::ssize(certain), 1);
  Sets sets;
  for (int tried = 0; tried < kMostCombinations && sets.size() <= kMostSets; ++tried) {
    std::vector<int64_t> set = certain;
    Range bar{-kInfinity, kInfinity};
    for (size_t i = 0; i < open.size(); ++i) {
      if (taken[i] == 0) {
        bar.low = std::max(bar.low, values[open[i]].low);
      } else {
        bar.high = std::min(bar.high, values[open[i]].high);
        set.push_back(open[i]);
      }
    }
    std::ranges::sort(set);
    if (bar.low <= bar.high) sets.push_back(std::move(set));
    if (!std::ranges::prev_permutation(taken).found) return sets;
  }
  return {};
}

}  // namespace

// If any bar parts the chosen from the others, the lowest top among the chosen does; likewise for groups.
bool is_valid_set(const Router& router, const Ranges& choices, std::span<const int64_t> ids) {
  const Ranges scores = group_scores(router, choices);
  std::vector<bool> chosen(choices.size());
  std::set<double> bars{mask_value(router)};
  for (const int64_t id : ids) {
    chosen[id] = true;
    bars.insert(choices[id].high);
  }
  return std::ranges::any_of(bars, [&](double bar) {
    const std::vector<GroupOptions> options = group_options(router, choices, chosen, bar);
    return std::ranges::any_of(
        scores, [&](Range score) { return can_keep(options, scores, score.high, kept_groups(router)); });
  });
}

Sets valid_sets(const Router& router, const Ranges& choices) {
  const int64_t size = std::ssize(choices) / router.n_group;
  std::set<std::vector<int64_t>> found;
  for (const std::vector<int64_t>& groups : top_sets(group_scores(router, choices), kept_groups(router))) {
    Ranges masked(choices.size(), {mask_value(router), mask_value(router)});
    for (const int64_t g : groups) std::copy_n(choices.begin() + g * size, size, masked.begin() + g * size);
    const Sets sets = top_sets(masked, router.top_k);
    found.insert(sets.begin(), sets.end());
    if (sets.empty() || found.size() > kMostSets) return {};
  }
  return {found.begin(), found.end()};
}

}  // namespace moecheck::valid_set
