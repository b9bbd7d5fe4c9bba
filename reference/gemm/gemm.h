// A GEMM as a device computes it: a matrix unit, a promotion interval and a scaling.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "reference/core/names.h"
#include "reference/formats/matrix.h"
#include "reference/gemm/matrix_unit.h"

namespace moecheck {

// docs/profiles.md has the formulas.
enum class Scaling : uint8_t {
  Exact,
  None,
  Tensor,
  Row,
  Block,
  BlockProduct,
  BlockUnfused,
  Dequantize,
  BlockSwapped
};
inline constexpr EnumNames<Scaling, 9> kScalingNames{
    "scaling",
    {"exact", "none", "tensor", "row", "block", "block_product", "block_unfused", "dequantize",
     "block_swapped"}};

struct GemmArithmetic {
  std::string unit = "exact";
  int64_t interval = 0;  // products in one chain; 0: all of them, or those of one scale block
  Scaling scaling = Scaling::Exact;
  int64_t splits = 1;          // split-K: so many parts, each a GEMM of its own, added in order
  bool narrow_splits = false;  // the parts are rounded to the layer's dtype, and so is each add

  bool operator==(const GemmArithmetic&) const = default;
};

// out[m, n] = sum over c of a[m, c] * b[n, c], with every scale of both. `dtype` is the layer's: what narrow
// operands are widened or dequantized to for a 16-bit unit. Refuses arithmetic that cannot take these
// operands. Uses all threads, also for one row of `a`, and gives the same bits for any thread count and
// instruction set.
void multiply(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
              std::span<float> out);

// Its scalar twin.
void multiply_scalar(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
                     std::span<float> out);

// Refuses, as multiply() would, arithmetic that cannot take the operands of this scheme.
void check_arithmetic(const GemmArithmetic& arithmetic, const Scheme& scheme);
// Whether check_arithmetic() would pass.
bool accepts(const GemmArithmetic& arithmetic, const Scheme& scheme);
// The units that can take this scheme under some scaling, widened if need be, in the order of matrix_units().
std::vector<const MatrixUnit*> units_for(const Scheme& scheme);

}  // namespace moecheck
