#include "reference/gemm/gemm.h"

#include <algorithm>

#include "reference/formats/convert.h"
#include "reference/gemm/scalar.h"
#include "reference/gemm/unit_models.h"
#include "reference/gemm/vectorized.h"

namespace moecheck {

Matrix with_rounded_scales(Matrix matrix, const Format& dtype) {
  round_all(dtype, matrix.row_scale);
  if (matrix.scale_format == &kF32) {
    matrix.block_scale = matrix.block_scale.clone();
    round_all(dtype, matrix.block_scale.mutable_values<float>());
  }
  return matrix;
}

void multiply(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
              std::span<float> out) {
  const Matrix weights = arithmetic.rounds_scales ? with_rounded_scales(b, dtype) : b;
  const GemmPlan plan = make_plan(a, weights, arithmetic, dtype);
  check_output(a, weights, out);
  if (!out.empty() && vectorizable(plan, a, weights)) {
    multiply_vectorized(plan, a, weights, out);
  } else {
    std::ranges::fill(out, kCanonicalNan);
  }
  compute_nan_outputs(plan, a, weights, out);
}

void multiply_scalar(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
                     std::span<float> out) {
  const Matrix weights = arithmetic.rounds_scales ? with_rounded_scales(b, dtype) : b;
  const GemmPlan plan = make_plan(a, weights, arithmetic, dtype);
  check_output(a, weights, out);
  std::ranges::fill(out, kCanonicalNan);
  compute_nan_outputs(plan, a, weights, out);
}

}  // namespace moecheck
