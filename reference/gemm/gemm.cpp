#include "reference/gemm/gemm.h"

namespace moecheck {

void multiply(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
              std::span<float> out) {
  multiply_scalar(a, b, arithmetic, dtype, out);
}

}  // namespace moecheck
