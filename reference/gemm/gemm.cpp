#include "reference/gemm/gemm.h"

#include <algorithm>

#include "reference/gemm/scalar.h"
#include "reference/gemm/unit_models.h"
#include "reference/gemm/vectorized.h"

namespace moecheck {

void multiply(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
              std::span<float> out) {
  const GemmPlan plan = make_plan(a, b, arithmetic, dtype);
  check_output(a, b, out);
  if (!out.empty() && vectorizable(plan, a, b)) {
    multiply_vectorized(plan, a, b, out);
  } else {
    std::ranges::fill(out, kCanonicalNan);
  }
  compute_nan_outputs(plan, a, b, out);
}

void multiply_scalar(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
                     std::span<float> out) {
  const GemmPlan plan = make_plan(a, b, arithmetic, dtype);
  check_output(a, b, out);
  std::ranges::fill(out, kCanonicalNan);
  compute_nan_outputs(plan, a, b, out);
}

}  // namespace moecheck
