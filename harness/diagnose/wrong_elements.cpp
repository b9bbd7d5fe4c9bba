#include "harness/diagnose/wrong_elements.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "harness/check/judge.h"
#include "harness/properties/variants.h"
#include "harness/verdicts/compare.h"
#include "reference/layer/routes.h"
#include "reference/ops/ops.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr size_t kMostRunsListed = 4;
constexpr int64_t kMapRows = 32;
constexpr int64_t kMapColumns = 64;

bool comes_before_the_experts(const std::string& stage) {
  return stage == "logits" || stage.starts_with("topk_") || stage.starts_with("x_q");
}

}  // namespace

WrongElements::WrongElements(const Problem& problem, const TensorMap& outputs, Mismatch mismatch)
    : mismatch_(std::move(mismatch)),
      width_(mismatch_.wrong.rank() == 0 ? 1 : mismatch_.wrong.dim(-1)),
      height_(mismatch_.wrong.size() / width_) {
  const Tensor& flagged = mismatch_.wrong;
  const bool by_token = flagged.rank() >= 2 && op_of(problem) != Op::Layout &&
                        (mismatch_.rows || flagged.dim(0) == token_count(problem));
  if (by_token) slots_ = height_ / flagged.dim(0);
  if (!by_token) row_noun_ = "row";
  compared_.resize(height_ / slots_);
  std::iota(compared_.begin(), compared_.end(), 0);
  if (by_token && mismatch_.rows) compared_ = *mismatch_.rows;
  partial_ = by_token && std::ssize(compared_) < token_count(problem);

  std::vector<uint8_t> in_column(width_);
  for (int64_t row = 0; row < height_; ++row) {
    const int64_t wrong = std::ranges::count(flags(row), 1);
    if (wrong == 0) continue;
    count_ += wrong;
    std::ranges::transform(in_column, flags(row), in_column.begin(), std::bit_or());
    rows_.push_back(
        {row, token_of(row), by_token && flagged.rank() == 3 ? std::optional(row % slots_) : std::nullopt});
    tokens_.insert(token_of(row));
  }
  for (int64_t column = 0; column < width_; ++column) {
    if (in_column[column] != 0) columns_.insert(column);
  }
  if (by_token && op_of(problem) == Op::MoeLayer && !comes_before_the_experts(mismatch_.stage))
    find_experts(problem, outputs);
}

void WrongElements::find_experts(const Problem& problem, const TensorMap& outputs) {
  std::vector<int64_t> all(token_count(problem));
  std::iota(all.begin(), all.end(), 0);
  for (ExpertRoutes& routes :
       plan_routes(layer_spec(problem), problem, routing_behind(problem, outputs), all)) {
    if (routes.shared()) continue;
    for (int64_t i = 0; i < routes.size(); ++i) {
      for (WrongRow& row : std::ranges::equal_range(rows_, routes.tokens[i], {}, &WrongRow::token)) {
        const bool adds = row.slot.value_or(routes.slots[i]) == routes.slots[i];
        if (adds && std::ranges::count(row.experts, routes.id) == 0) row.experts.push_back(routes.id);
      }
    }
    expert_tokens_[routes.id] = std::move(routes.tokens);
  }
}

std::set<int64_t> WrongElements::experts() const {
  std::set<int64_t> experts;
  for (const WrongRow& row : rows_) experts.insert(row.experts.begin(), row.experts.end());
  return experts;
}

std::string describe_set(const std::string& noun, const std::set<int64_t>& members) {
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (const int64_t member : members) {
    if (runs.empty() || runs.back().second + 1 != member) runs.emplace_back(member, member);
    runs.back().second = member;
  }
  if (runs.size() > kMostRunsListed)
    return fmt::format("{} from {} to {}", counted(std::ssize(members), noun), *members.begin(),
                       *members.rbegin());
  std::string text = members.size() == 1 ? noun : noun + "s";
  for (const auto& [first, last] : runs) {
    text += fmt::format("{}{}", first == runs.front().first ? " " : ",", first);
    if (last != first) text += fmt::format("-{}", last);
  }
  return text;
}

std::string describe_extent(const WrongElements& wrong) {
  std::vector<std::string> parts{describe_set(wrong.row_noun(), wrong.tokens())};
  // A token's sum does not say which of its experts is at fault.
  const std::set<int64_t> experts = wrong.experts();
  if (!experts.empty() && (wrong.rows().front().slot || wrong.tokens().size() == 1 || experts.size() == 1))
    parts.push_back(describe_set("expert", experts));
  parts.push_back(describe_set("column", wrong.columns()));
  return fmt::format(
      "{} of {}, in {}", with_commas(wrong.count()),
      counted(wrong.height() * wrong.width(), wrong.is_partial() ? "compared output" : "output"),
      join(parts, ", "));
}

std::string describe_example(const WrongElements& wrong, const Format* dtype) {
  Mismatch mismatch = wrong.mismatch();
  const int64_t row = wrong.rows().front().index;
  const int64_t column = std::ranges::find(wrong.flags(row), 1) - wrong.flags(row).begin();
  const auto fits = [&](float value) { return same_bits(decode(*dtype, encode(*dtype, value)), value); };
  const bool widened = mismatch.format == &kF32 && dtype != nullptr && !mismatch.stage.ends_with("scale");
  if (widened && fits(wrong.expected(row)[column]) && fits(wrong.actual(row)[column]))
    mismatch.format = dtype;
  const std::string text = describe(mismatch);
  return text.substr(text.find("at ["));
}

ErrorMap error_map(const WrongElements& wrong) {
  const int64_t rows = std::min(wrong.height(), kMapRows);
  const int64_t cols = std::min(wrong.width(), kMapColumns);
  std::vector<int64_t> marked(rows * cols);
  std::vector<int64_t> sizes(rows * cols);
  for (int64_t row = 0; row < wrong.height(); ++row) {
    const std::span<const uint8_t> flags = wrong.flags(row);
    for (int64_t col = 0; col < wrong.width(); ++col) {
      const int64_t cell = row * rows / wrong.height() * cols + col * cols / wrong.width();
      marked[cell] += flags[col];
      ++sizes[cell];
    }
  }
  ErrorMap map{wrong.height(), wrong.width(), std::vector<std::string>(rows)};
  // One wrong element is enough to show.
  for (int64_t cell = 0; cell < rows * cols; ++cell)
    map.cells[cell / cols] +=
        static_cast<char>(marked[cell] == 0 ? '0' : '1' + 8 * marked[cell] / sizes[cell]);
  return map;
}

}  // namespace moecheck
