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

  // Those with a wrong element.
  const std::vector<WrongRow>& rows() const { return rows_; }
  const std::set<int64_t>& tokens() const { return tokens_; }
  const std::set<int64_t>& columns() const { return columns_; }
  std::set<int64_t> experts() const;

  const std::vector<int64_t>& compared_tokens() const { return compared_; }
  bool is_partial() const { return partial_; }  // other tokens were not compared
  int64_t token_of(int64_t row) const { return compared_[row / slots_]; }
  int64_t slots() const { return slots_; }
  // "token", or "row" where the first axis is something else.
  const std::string& row_noun() const { return row_noun_; }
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
  std::string row_noun_ = "token";
  std::vector<int64_t> compared_;
  std::vector<WrongRow> rows_;
  std::set<int64_t> tokens_;
  std::set<int64_t> columns_;
  std::map<int64_t, std::vector<int64_t>> expert_tokens_;
};

// "token 3", "tokens 0, 4-7" or "40 tokens from 2 to 97"
std::string describe_set(const std::string& noun, const std::set<int64_t>& members);
// "16 of 264,192 outputs, in token 128, expert 41, columns 2032-2047"
std::string describe_extent(const WrongElements& wrong);
// "at [128,3,2032] expected 0x4140 (12), got 0x0000 (0)". Values that `dtype` holds are shown in its bits.
std::string describe_example(const WrongElements& wrong, const Format* dtype);
ErrorMap error_map(const WrongElements& wrong);

}  // namespace moecheck
