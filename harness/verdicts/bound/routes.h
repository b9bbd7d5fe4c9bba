// The second half of an expert, from intervals of h to the errors of each route's weighted result.
#pragma once

#include "harness/verdicts/bound/hidden.h"
#include "reference/core/huge_pages.h"

namespace moecheck {

// A result, and what legal kernels may add to it: a sum of many small errors of unknown sign, whose sizes
// have the norm sqrt(variance), and up to `slack` more.
struct Uncertain {
  double value = 0;
  double variance = 0;
  double slack = 0;    // infinite where some legal kernel's result is not finite
  double lean = 0;     // how far the small errors can move the result by favouring larger magnitudes
  double carried = 0;  // the part of `variance` that comes from the moves of h
};

// Rows of results. The small errors of one row are not independent, and `draws` shows how they go together:
// its rows from r * draw_count on are row r's errors under random signs.
struct UncertainRows {
  UncertainRows() = default;
  UncertainRows(int64_t rows, int64_t row_length, int draws_per_row)
      : width(row_length),
        draw_count(draws_per_row),
        values(vector_on_huge_pages<Uncertain>(rows * width)),
        draws(rows * draw_count, width) {}

  std::span<Uncertain> operator[](int64_t row) { return std::span(values).subspan(row * width, width); }
  std::span<const Uncertain> operator[](int64_t row) const {
    return std::span(values).subspan(row * width, width);
  }

  int64_t width = 0;
  int draw_count = 0;
  std::vector<Uncertain> values;
  FloatRows draws;
  FloatRows moves;  // of routes: how far each value of h may move, times the router weight
  // Of routes that are quantized: how far a result typically lies from its code, as a share of the result.
  std::vector<float> code_errors;
};

// Adds a rounding's error to `y`, and returns its variance.
double rounding_variance(const Grid& dtype, Rounds rounds, Uncertain& y);

// One way in which the routes' h may be quantized.
struct SecondInput {
  const HiddenRows& hidden;
  InputQuantizer quantizer;
  Interval tensor_amax;
};

// One result for each input.
std::vector<UncertainRows> bound_routes(const BoundedLayer& layer, const ExpertRoutes& routes,
                                        const std::vector<SecondInput>& inputs, int draw_count);

}  // namespace moecheck
