// What a legal GEMM may add to each exact dot product.
#pragma once

#include <cmath>
#include <string_view>

#include "harness/verdicts/bound/weight_products.h"
#include "harness/verdicts/interval.h"
#include "reference/layer/profile.h"

namespace moecheck {

// The least exact arithmetic that a GEMM may be using.
struct SumModel {
  const Format* dtype = &kBf16;
  int fraction_bits = 23;
  int64_t chain = 0;          // products that a narrower accumulator than fp32 sums at a time; 0: all
  int64_t narrow_splits = 0;  // parts that are rounded to dtype and added in it
  bool dequantizes = false;   // scaled operands may be rounded to dtype
  bool flushes = false;       // operands that are subnormal in dtype may count as zero

  // The number of products between two cuts of a narrow accumulator whose losses no fitted term covers.
  // Otherwise 0.
  int cut_every = 0;
  bool rounds_down = false;

  bool narrow() const { return fraction_bits < 23; }
};

// Returns a declared GEMM's own model, or for an open GEMM the worst of those that are legal on `arch`.
SumModel sum_model(const GemmArithmetic& gemm, bool open, const Scheme& scheme, bool quantized_input,
                   std::string_view arch);

// What errors of known size and unknown sign in a GEMM's input do to its result. Construct it before the
// products' run(), and ask it afterwards.
class CarriedError {
 public:
  CarriedError(WeightProducts& products, const FloatRows& sizes)
      : CarriedError(products, sizes, products.request(sizes, View::Value)) {}
  // Where `sums`, the product of the sizes and the weights, has been requested already.
  CarriedError(WeightProducts& products, const FloatRows& sizes, const FloatRows& sums)
      : norms_(products.request(sizes, View::Square)), sums_(sums) {}

  struct Row {
    const float* norms;
    const float* sums;

    // The error of a column if the inputs' errors have random signs.
    float deviation(int64_t col) const { return norms[col]; }
    // The error if their signs are all alike. It is 0 where chance explains the weights' sum, which is fitted
    // as 3.5 deviations.
    float through_mean(int64_t col) const { return std::fabs(sums[col]) > 3.5F * norms[col] ? sums[col] : 0; }
  };
  Row operator[](int64_t row) const { return {norms_.data(row), sums_.data(row)}; }

 private:
  const FloatRows& norms_;
  const FloatRows& sums_;
};

struct DotError {
  float dot = 0;    // exact, but for a small part of `noise`
  float norm = 0;   // of the products
  float noise = 0;  // the deviation of errors that go either way
  float bias = 0;   // the size of those that add up
  float below = 0;  // how far rounding or flushing the operands can lower the result
  float above = 0;
};

// An interval of so many `noise` holds all but about one dot product in 10^9: `noise` takes the largest
// partial sum for every step, and the largest truncation, and so is about twice the real deviation.
// The number is fitted with verdict_rates_test.
inline constexpr float kNoiseReach = 4;

// One row of DotError, field by field, so that loops over it vectorize.
struct DotErrors {
  explicit DotErrors(int64_t cols)
      : dot(cols), norm(cols), noise(cols), bias(cols), below(cols), above(cols) {}

  DotError operator[](size_t col) const {
    return {dot[col], norm[col], noise[col], bias[col], below[col], above[col]};
  }

  std::vector<float> dot;
  std::vector<float> norm;
  std::vector<float> noise;
  std::vector<float> bias;
  std::vector<float> below;
  std::vector<float> above;
};

// The errors of a times the weights. Construct it before the products' run(), and ask it afterwards.
class GemmError {
 public:
  // With `rounds_a`, rounding and flushing of `a` are covered too.
  GemmError(WeightProducts& products, const FloatRows& a, const SumModel& accumulator, bool rounds_a);

  DotErrors operator[](int64_t row) const;

 private:
  // A change of operands that a kernel makes or does not make, and its effect times `sign`.
  struct Change {
    const FloatRows* effect;
    float sign;
  };

  SumModel accumulator_;
  int64_t length_;
  const FloatRows& dots_;
  const FloatRows& norms_;
  const FloatRows* signs_ = nullptr;
  std::vector<Change> changes_;
};

}  // namespace moecheck
