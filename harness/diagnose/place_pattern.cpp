#include <algorithm>
#include <bit>
#include <cmath>

#include "harness/diagnose/pattern.h"

namespace moecheck {
namespace {

using Found = std::optional<ErrorPattern>;

constexpr int64_t kSmallestTile = 8;
constexpr int64_t kLargestTile = 256;
// A pattern is named only if members picked at random would show it less often than this.
constexpr double kMostChance = 1e-3;
constexpr double kLeastFill = 0.6;
constexpr double kFewestPeriods = 2.5;

bool is_unlikely(double share, size_t members) {
  return std::pow(share, static_cast<double>(members)) < kMostChance;
}

double share_of(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

int64_t largest_tile_dividing(int64_t offset) {
  return std::min(kLargestTile, int64_t{1} << std::countr_zero(static_cast<uint64_t>(offset) | (1U << 16U)));
}

// The shortest of the periods that leave the largest share right.
Found periodic(PatternKind kind, const std::set<int64_t>& members) {
  Found best;
  double least_share = 0.51;
  for (int64_t period = 2; period <= kLargestTile && 2 * period <= *members.rbegin() - *members.begin();
       ++period) {
    std::set<int64_t> phases;
    for (const int64_t member : members) phases.insert(member % period);
    const double share = share_of(std::ssize(phases), period);
    // Among so many periods some will fit a few scattered members, but such a one leaves most of its places
    // empty.
    const double places = share * static_cast<double>(*members.rbegin() - *members.begin() + 1);
    const bool fills_its_places =
        static_cast<double>(members.size()) >= kLeastFill * places &&
        static_cast<double>(members.size()) >= kFewestPeriods * static_cast<double>(phases.size());
    if (share >= least_share || !fills_its_places || !is_unlikely(share, members.size() - phases.size()))
      continue;
    least_share = share;
    best = ErrorPattern{kind, {period}, index_set(phases)};
  }
  return best;
}

Found column_pattern(const WrongElements& wrong) {
  const int64_t first = *wrong.columns().begin();
  const int64_t last = *wrong.columns().rbegin();
  const int64_t width = wrong.width();
  if (!is_unlikely(share_of(last - first + 1, width), wrong.count() - 1))
    return periodic(PatternKind::PeriodicColumns, wrong.columns());
  for (int64_t tile = kSmallestTile; tile <= kLargestTile && tile < width; tile *= 2) {
    if (first / tile != last / tile) continue;
    const int64_t begin = first / tile * tile;
    if (begin + tile > width) return ErrorPattern{PatternKind::RaggedColumnTile, {begin}};
    return ErrorPattern{begin + tile == width ? PatternKind::LastColumnTile : PatternKind::OneColumnTile,
                        {tile}};
  }
  Found period = periodic(PatternKind::PeriodicColumns, wrong.columns());
  if (period || 4 * (last - first + 1) > 3 * width) return period;
  return last + 1 == width ? ErrorPattern{PatternKind::ColumnsFrom, {first}}
                           : ErrorPattern{PatternKind::ColumnBand};
}

Found token_pattern(const WrongElements& wrong) {
  const std::vector<int64_t>& compared = wrong.compared_tokens();
  const std::set<int64_t>& tokens = wrong.tokens();
  const int64_t first = *tokens.begin();
  const int64_t from_first = compared.end() - std::ranges::lower_bound(compared, first);
  if (tokens.size() == compared.size()) return std::nullopt;
  if (from_first == 1) return ErrorPattern{PatternKind::LastRow};
  if (from_first == std::ssize(tokens)) return ErrorPattern{PatternKind::RowsFrom, {first}};
  return compared.back() + 1 == std::ssize(compared) ? periodic(PatternKind::PeriodicRows, tokens)
                                                     : std::nullopt;
}

// One that serves every wrong row, where no other does.
std::optional<int64_t> sole_expert(const WrongElements& wrong) {
  std::vector<int64_t> common = wrong.rows().front().experts;
  for (const WrongRow& row : wrong.rows())
    std::erase_if(common, [&](int64_t expert) { return std::ranges::count(row.experts, expert) == 0; });
  return common.size() == 1 ? std::optional(common.front()) : std::nullopt;
}

Found expert_pattern(const WrongElements& wrong) {
  if (wrong.expert_tokens().size() < 2) return std::nullopt;
  if (const std::optional<int64_t> expert = sole_expert(wrong)) {
    if (wrong.rows().size() < 2) return std::nullopt;
    return ErrorPattern{PatternKind::OneExpert,
                        {*expert, std::ssize(wrong.tokens()), std::ssize(wrong.expert_tokens().at(*expert))}};
  }
  const std::set<int64_t> experts = wrong.experts();
  if (experts.empty()) return ErrorPattern{PatternKind::NoExpert};
  const auto later = std::distance(wrong.expert_tokens().find(*experts.begin()), wrong.expert_tokens().end());
  const bool are_the_last = later == std::ssize(experts) && experts.size() < wrong.expert_tokens().size();
  if (!are_the_last || !wrong.rows().front().slot) return std::nullopt;
  return ErrorPattern{PatternKind::ExpertsFrom, {*experts.begin()}};
}

Found slot_pattern(const WrongElements& wrong) {
  const std::optional<int64_t> slot = wrong.rows().front().slot;
  const bool same = std::ranges::all_of(wrong.rows(), [&](const WrongRow& row) { return row.slot == slot; });
  if (!slot || !same || !is_unlikely(share_of(1, wrong.slots()), wrong.rows().size() - 1))
    return std::nullopt;
  return ErrorPattern{PatternKind::OneSlot, {*slot}};
}

// `holds` is asked about a row's place among its expert's rows, and their number.
template <typename Holds>
bool singles_out_the_wrong_rows(const WrongElements& wrong, Holds holds) {
  std::set<std::pair<int64_t, int64_t>> marked;  // token and expert
  std::set<int64_t> marked_tokens;
  for (const auto& [expert, tokens] : wrong.expert_tokens()) {
    for (int64_t place = 0; place < std::ssize(tokens); ++place) {
      if (!holds(place, std::ssize(tokens)) ||
          !std::ranges::binary_search(wrong.compared_tokens(), tokens[place]))
        continue;
      marked.emplace(tokens[place], expert);
      marked_tokens.insert(tokens[place]);
    }
  }
  const auto is_marked = [&](const WrongRow& row) {
    return std::ranges::any_of(row.experts,
                               [&](int64_t expert) { return marked.contains({row.token, expert}); });
  };
  const bool by_slot = wrong.rows().front().slot.has_value();
  const auto suspects = static_cast<int64_t>(by_slot ? marked.size() : marked_tokens.size());
  const bool exactly = suspects == std::ssize(wrong.rows()) && suspects < wrong.height();
  return std::ranges::all_of(wrong.rows(), is_marked) &&
         (exactly || is_unlikely(share_of(suspects, wrong.height()), wrong.rows().size()));
}

Found tile_pattern(const WrongElements& wrong) {
  if (singles_out_the_wrong_rows(wrong, [](int64_t place, int64_t rows) { return place + 1 == rows; })) {
    const std::optional<int64_t> expert = sole_expert(wrong);
    const int64_t before = expert ? std::ssize(wrong.expert_tokens().at(*expert)) - 1 : 1;
    if (before == 0 || largest_tile_dividing(before) < kSmallestTile)
      return ErrorPattern{PatternKind::ExpertLastRow};
    return ErrorPattern{PatternKind::LoneLastRow, {before}};
  }
  for (int64_t tile = kLargestTile; tile >= kSmallestTile; tile /= 2) {
    const auto test = [&](auto holds) { return singles_out_the_wrong_rows(wrong, holds); };
    if (test([=](int64_t place, int64_t) { return place % tile == tile - 1; }))
      return ErrorPattern{PatternKind::TileLastRow, {tile}};
    if (test([=](int64_t place, int64_t) { return place % tile == 0 && place > 0; }))
      return ErrorPattern{PatternKind::TileFirstRow, {tile}};
    if (test([=](int64_t place, int64_t rows) { return place >= tile && place >= rows / tile * tile; }))
      return ErrorPattern{PatternKind::RaggedRowTile, {tile}};
    if (test([=](int64_t place, int64_t) { return place >= tile; }))
      return ErrorPattern{PatternKind::LaterRowTiles, {tile}};
  }
  return std::nullopt;
}

}  // namespace

std::vector<ErrorPattern> place_patterns(const WrongElements& wrong) {
  const Found tile = tile_pattern(wrong);
  std::vector<ErrorPattern> patterns;
  for (const Found& found : {expert_pattern(wrong), slot_pattern(wrong), tile ? tile : token_pattern(wrong),
                             column_pattern(wrong)}) {
    if (found) patterns.push_back(*found);
  }
  return patterns;
}

}  // namespace moecheck
