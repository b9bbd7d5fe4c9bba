// What a legal GEMM may add to each exact dot product.
#pragma once

#include <cmath>
#include <deque>
#include <string_view>

#include "harness/verdicts/float_rows.h"
#include "reference/formats/matrix.h"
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

  // Of a narrow accumulator whose losses no fitted term covers: the products between two cuts of its result,
  // else 0.
  int cut_every = 0;
  bool rounds_down = false;

  bool narrow() const { return fraction_bits < 23; }
};

// For a declared GEMM, its own. For an open one, the worst of those that are legal on `arch`.
SumModel sum_model(const GemmArithmetic& gemm, bool open, const Scheme& scheme, bool quantized_input,
                   std::string_view arch);

// Any number of products with one weight matrix, which is read once, a few rows at a time.
class WeightProducts {
 public:
  WeightProducts(const Matrix& weights, const Format& dtype) : weights_(weights), dtype_(dtype) {}

  // [a.rows, weights.rows], filled in by run(): `a` times that view of the weights. With View::Square it is
  // the norm of the element-wise products of `a` and the weights.
  const FloatRows& request(FloatRows a, View view);
  void run();

 private:
  struct Request {
    FloatRows a;
    View view;
    std::vector<float> units;  // of a's rows, for View::Square
    FloatRows result;
  };
  void run_rows(int64_t first, int64_t count);

  const Matrix& weights_;
  const Format& dtype_;
  std::deque<Request> requests_;
};

// What errors of known size and unknown sign in a GEMM's input do to its result. Construct it before the
// products' run(), and ask it afterwards.
class CarriedError {
 public:
  CarriedError(WeightProducts& products, const FloatRows& sizes)
      : norms_(products.request(sizes, View::Square)), sums_(products.request(sizes, View::Value)) {}

  // If their signs are random.
  float deviation(int64_t row, int64_t col) const { return norms_.data(row)[col]; }
  // If they are all alike, where the weights have a real mean; 0 where chance explains the sum.
  float through_mean(int64_t row, int64_t col) const {
    const float sum = sums_.data(row)[col];
    return std::fabs(sum) > 3.5F * deviation(row, col) ? sum : 0;
  }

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
inline constexpr float kNoiseReach = 4;

// The errors of a times the weights. Construct it before the products' run(), and ask it afterwards.
class GemmError {
 public:
  // With `rounds_a`, rounding and flushing of `a` are covered too.
  GemmError(WeightProducts& products, const FloatRows& a, const SumModel& accumulator, bool rounds_a);

  DotError at(int64_t row, int64_t col) const;
  float dot(int64_t row, int64_t col) const { return dots_.data(row)[col]; }

 private:
  // A change of operands that a kernel makes or does not make, and its effect times `sign`.
  struct Change {
    const FloatRows* effect;
    float sign;
  };

  SumModel accumulator_;
  float length_;
  float root_length_;
  float chain_share_;  // of all products
  float root_chain_share_;
  float narrow_unit_;
  float split_noise_;  // per unit of the largest partial sum
  float split_floor_;
  float largest_part_;
  const FloatRows& dots_;
  const FloatRows& norms_;
  const FloatRows* signs_ = nullptr;
  std::vector<Change> changes_;
};

}  // namespace moecheck
