#include "harness/diagnose/wrong_elements.h"

#include <algorithm>
#include <cmath>

#include "cases/tokens.h"
#include "harness/backend/regions.h"
#include "harness/judge/judge.h"
#include "harness/verdicts/compare.h"
#include "reference/layer/routes.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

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
  by_token_ = by_token;
  compared_ = count_up(height_ / slots_);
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
  const std::vector<int64_t> all = count_up(token_count(problem));
  for (ExpertRoutes& routes :
       plan_routes(layer_spec(problem), problem, routing_behind(problem, outputs), all)) {
    if (routes.shared()) continue;
    for (int64_t i = 0; i < routes.size(); ++i) {
      for (WrongRow& row : std::ranges::equal_range(rows_, routes.tokens[i], {}, &WrongRow::token)) {
        const bool adds = row.slot.value_or(routes.slots[i]) == routes.slots[i];
        if (adds && std::ranges::count(row.experts, routes.id) == 0) row.experts.push_back(routes.id);
      }
    }
    std::vector<int64_t>& tokens = expert_tokens_[routes.id];  // of all its copies
    tokens.insert(tokens.end(), routes.tokens.begin(), routes.tokens.end());
    std::ranges::sort(tokens);
  }
}

std::set<int64_t> WrongElements::experts() const {
  std::set<int64_t> experts;
  for (const WrongRow& row : rows_) experts.insert(row.experts.begin(), row.experts.end());
  return experts;
}

ErrorPlace error_place(const WrongElements& wrong) {
  // A token's sum does not say which of its experts is at fault.
  const std::set<int64_t> experts = wrong.experts();
  const bool tells_experts = wrong.rows().front().slot || wrong.tokens().size() == 1 || experts.size() == 1;
  return {.wrong = wrong.count(),
          .compared = wrong.height() * wrong.width(),
          .partial = wrong.is_partial(),
          .by_token = wrong.by_token(),
          .rows = index_set(wrong.tokens()),
          .experts = tells_experts ? index_set(experts) : IndexSet{},
          .columns = index_set(wrong.columns())};
}

ErrorSize error_size(const WrongElements& wrong) {
  const std::span<const float> expected = wrong.mismatch().expected.values<float>();
  const std::span<const float> actual = wrong.mismatch().actual.values<float>();
  const std::span<const uint8_t> flags = wrong.mismatch().wrong.values<uint8_t>();
  double error_squares = 0;
  double expected_squares = 0;
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i] != 0 && !std::isfinite(actual[i])) return {.not_finite = true};
    if (!std::isfinite(expected[i])) continue;
    expected_squares += double{expected[i]} * expected[i];
    if (flags[i] != 0) error_squares += (double{actual[i]} - expected[i]) * (double{actual[i]} - expected[i]);
  }
  return expected_squares > 0 ? ErrorSize{std::sqrt(error_squares / expected_squares)} : ErrorSize{};
}

WrongElement first_wrong_element(const WrongElements& wrong, const Format* dtype) {
  const Mismatch& mismatch = wrong.mismatch();
  const int64_t row = wrong.rows().front().index;
  const int64_t column = std::ranges::find(wrong.flags(row), 1) - wrong.flags(row).begin();
  const float expected = wrong.expected(row)[column];
  const float actual = wrong.actual(row)[column];
  const auto fits = [&](float value) { return same_bits(decode(*dtype, encode(*dtype, value)), value); };
  const bool widened = mismatch.format == &kF32 && dtype != nullptr && !mismatch.stage.ends_with("scale");
  const Format& format = widened && fits(expected) && fits(actual) ? *dtype : *mismatch.format;
  Shape index = index_of(mismatch.wrong.shape(), row * wrong.width() + column);
  if (mismatch.rows && !index.empty()) index[0] = mismatch.rows->at(index[0]);
  return {
      std::move(index), format.bits, {encode(format, expected), expected}, {encode(format, actual), actual}};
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
