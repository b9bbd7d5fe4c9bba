// The fp32 products in which the bound spends most of its time. Unlike a BLAS, they give the same bits on
// every instruction set and for every split of the work, so that a verdict does too.
#pragma once

#include <deque>

#include "harness/verdicts/bound/product_job.h"

namespace moecheck {

// Random errors through the weights.
struct DrawnErrors {
  const FloatRows& sums;  // of each row's sizes, without their signs
  FloatRows& draws;       // those of row r begin at row r * draw_count
};

// Any number of products with one weight matrix, which is read once, a few rows at a time.
class WeightProducts {
 public:
  WeightProducts(const Matrix& weights, const Format& dtype) : weights_(weights), dtype_(dtype) {}

  // [a.rows, weights.rows], filled in by run(): `a` times that view of the weights. With View::Square it is
  // the norm of the element-wise products of `a` and the weights, and with View::Sign the sum of their signs.
  const FloatRows& request(FloatRows a, View view);
  // Likewise, for errors as in ErrorSources. `keys` has the shape of `sizes`.
  DrawnErrors request_draws(const FloatRows& sizes, std::span<const uint32_t> keys, int draw_count);
  void run();

 private:
  const Matrix& weights_;
  const Format& dtype_;
  std::deque<ViewProduct> products_;
  std::deque<DrawProduct> draws_;
};

}  // namespace moecheck
