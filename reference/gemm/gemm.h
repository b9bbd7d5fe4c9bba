// A GEMM as a device computes it: a matrix unit, a promotion interval and a scaling.
#pragma once

#include <optional>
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
  BlockSwapped,
  BlockRescaled
};
inline constexpr EnumNames<Scaling, 10> kScalingNames{
    "scaling",
    {"exact", "none", "tensor", "row", "block", "block_product", "block_unfused", "dequantize",
     "block_swapped", "block_rescaled"}};

// Stream-K: whole tiles go to `blocks` thread blocks in waves, and the K-tiles of the last ones are shared
// out evenly.
struct StreamK {
  int64_t m = 0;  // a tile's rows, columns and depth
  int64_t n = 0;
  int64_t k = 0;
  int64_t blocks = 0;
  int64_t raster = 1;      // rows of tiles that are walked together, column by column
  int64_t short_wave = 0;  // a last wave of at most so many tiles is shared out with the wave before it
  int64_t least = 1;       // K-tiles that a block takes
  int64_t multiple = 1;    // and what that is a multiple of

  bool operator==(const StreamK&) const = default;
};

struct GemmArithmetic {
  std::string unit = "exact";
  int64_t interval = 0;  // products in one chain; 0: all of them, or those of one scale block
  Scaling scaling = Scaling::Exact;
  int64_t splits = 1;          // split-K: so many parts, each a GEMM of its own, added in order
  bool narrow_splits = false;  // the parts are rounded to the layer's dtype, and so is each add

  // How the parts are made, if they are not equal. With `cuts`, there is one more part than those.
  std::vector<int64_t> cuts;        // the columns at which a part begins, ascending
  int64_t interleave = 0;           // runs of so many products are dealt to the parts in turn
  std::optional<StreamK> stream_k;  // in a layer, it gives each tile its cuts, and `splits` is the most parts
  bool last_part_first = false;
  bool rounds_scales = false;  // b's fp32 scales are rounded to the layer's dtype

  bool operator==(const GemmArithmetic&) const = default;
};

// out[m, n] = sum over c of a[m, c] * b[n, c], with every scale of both. `dtype` is the layer's: what narrow
// operands are widened or dequantized to for a 16-bit unit. Refuses arithmetic that cannot take these
// operands. Uses all threads, also for one row of `a`, and gives the same bits for any thread count and
// instruction set.
void multiply(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
              std::span<float> out);

// The scalar twin of multiply().
void multiply_scalar(const Matrix& a, const Matrix& b, const GemmArithmetic& arithmetic, const Format& dtype,
                     std::span<float> out);

// Returns the matrix with its fp32 scales rounded to `dtype`.
Matrix with_rounded_scales(Matrix matrix, const Format& dtype);

// Refuses, as multiply() would, arithmetic that cannot take the operands of this scheme.
void check_arithmetic(const GemmArithmetic& arithmetic, const Scheme& scheme);
// Whether check_arithmetic() would pass.
bool accepts(const GemmArithmetic& arithmetic, const Scheme& scheme);
// The units that can take this scheme under some scaling, widened if need be, in the order of matrix_units().
std::vector<const MatrixUnit*> units_for(const Scheme& scheme);

}  // namespace moecheck
