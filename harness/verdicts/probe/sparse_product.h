// A GEMM whose weights have only a few non-zeros in a row.
#pragma once

#include <optional>
#include <vector>

#include "harness/verdicts/probe/legal_values.h"
#include "reference/formats/matrix.h"

namespace moecheck {

class SparseProduct {
 public:
  // Returns nothing if a row has too many weights. The accumulator keeps at least `fraction_bits`.
  static std::optional<SparseProduct> of(const Matrix& weights, std::span<const float> bias,
                                         const Format& dtype, int fraction_bits);

  // The results before any rounding, but for one ahead of the bias.
  std::vector<LegalValues> operator()(std::span<const LegalValues> inputs) const;

 private:
  struct Weight {
    int64_t column;
    LegalValues value;
    bool has_plain_scale;  // a power of two, so that the matrix unit sees the value's own bits
  };

  SparseProduct(const Format& dtype, int fraction_bits)
      : dtype_(dtype), fraction_bits_(fraction_bits), sums_in_dtype_(fraction_bits < dtype.mantissa_bits) {}
  LegalValues sum(std::span<const Weight> row, std::span<const LegalValues> inputs) const;
  float accumulator_error(std::span<const Weight> row, std::span<const LegalValues> inputs) const;

  Grid dtype_;
  int fraction_bits_;
  bool sums_in_dtype_;  // as split parts may be
  std::vector<std::vector<Weight>> rows_;
  std::vector<float> bias_;
};

}  // namespace moecheck
