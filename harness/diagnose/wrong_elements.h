// A mismatch as a matrix whose rows know their tokens and experts.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "harness/verdicts/judgement.h"
#include "reports/result.h"

namespace moecheck {

struct WrongRow {
  int64_t index = 0;  // in the matrix
  int64_t token = 0;
  std::optional<int64_t> slot;
  std::vector<int64_t> experts;  // that add to it, on this rank
};

class WrongElements {
 public:
  // `outputs` may hold the backend's routing.
  WrongElements(const Problem& problem, const TensorMap& outputs, Mismatch mismatch);

  const Mismatch& mismatch() const { return mismatch_; }
  int64_t count() const { return count_; }
  int64_t height() const { return height_; }
  int64_t width() const { return width_; }
  std::span<const float> expected(int64_t row) const { return row_of<float>(mismatch_.expected, row); }
  std::span<const float> actual(int64_t row) const { return row_of<float>(mismatch_.actual, row); }
  std::span<const uint8_t> flags(int64_t row) const { return row_of<uint8_t>(mismatch_.wrong, row); }

  // The rows that have a wrong element.
  const std::vector<WrongRow>& rows() const { return rows_; }
  const std::set<int64_t>& tokens() const { return tokens_; }
  const std::set<int64_t>& columns() const { return columns_; }
  std::set<int64_t> experts() const;

  const std::vector<int64_t>& compared_tokens() const { return compared_; }
  bool is_partial() const { return partial_; }  // other tokens were not compared
  int64_t token_of(int64_t row) const { return compared_[row / slots_]; }
  int64_t slots() const { return slots_; }
  bool by_token() const { return by_token_; }  // the first axis is the tokens
  // The tokens of each expert of this rank, ascending, as most kernels order its rows. Empty if not known.
  const std::map<int64_t, std::vector<int64_t>>& expert_tokens() const { return expert_tokens_; }

 private:
  template <typename T>
  std::span<const T> row_of(const Tensor& tensor, int64_t row) const {
    return tensor.values<T>().subspan(row * width_, width_);
  }
  void find_experts(const Problem& problem, const TensorMap& outputs);

  Mismatch mismatch_;
  int64_t width_;
  int64_t height_;
  int64_t slots_ = 1;  // rows for each token
  int64_t count_ = 0;
  bool partial_ = false;
  bool by_token_ = true;
  std::vector<int64_t> compared_;
  std::vector<WrongRow> rows_;
  std::set<int64_t> tokens_;
  std::set<int64_t> columns_;
  std::map<int64_t, std::vector<int64_t>> expert_tokens_;
};

ErrorPlace error_place(const WrongElements& wrong);
// Measures the error. Only `relative` and `not_finite` of the result are set.
ErrorSize error_size(const WrongElements& wrong);
// Values that `dtype` holds are given in its bits.
WrongElement first_wrong_element(const WrongElements& wrong, const Format* dtype);
ErrorMap error_map(const WrongElements& wrong);

}  // namespace moecheck
