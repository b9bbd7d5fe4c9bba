// Rows of floats, and a few loops over them. Unlike a BLAS, they give the same
// bits on every instruction set and for every split of the work, so that a verdict does too.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "reference/formats/vectorized.h"

namespace moecheck {

inline constexpr int64_t kFloatLanes = 8;

// Padded with zeros on both axes, so that no loop has a remainder.
class FloatRows {
 public:
  FloatRows() = default;
  FloatRows(int64_t rows, int64_t cols);

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  int64_t stride() const { return stride_; }
  std::span<float> operator[](int64_t row) { return {data(row), static_cast<size_t>(cols_)}; }
  std::span<const float> operator[](int64_t row) const { return {data(row), static_cast<size_t>(cols_)}; }
  float* data(int64_t row) { return reinterpret_cast<float*>(blocks_.data()) + row * stride_; }
  const float* data(int64_t row) const {
    return reinterpret_cast<const float*>(blocks_.data()) + row * stride_;
  }
  std::span<float> padded() { return {data(0), blocks_.size() * kFloatLanes}; }
  bool all_zero() const;

 private:
  struct alignas(32) Block {
    std::array<float, kFloatLanes> values;
  };

  int64_t rows_ = 0;
  int64_t cols_ = 0;
  int64_t stride_ = 0;
  std::vector<Block> blocks_;
};

// out[m][first + n] = a[m] . b[n], where `first` is even.
void dot_rows(const FloatRows& a, const FloatRows& b, FloatRows& out, int64_t first = 0);

// What may stand for each value v of a matrix in a product.
enum class View : uint8_t {
  Value,
  Square,  // with v first divided by its row's row_unit()
  Sign,    // -1, 0 or 1
  Magnitude,
  RoundingError,  // D(v) - v
  Subnormal,      // v where it is subnormal in D, else 0
};

struct Format;
FloatRows view_of(FloatRows values, View view, const Format& dtype);

// The power of two at the row's largest magnitude. Dividing by it keeps squares in range.
float row_unit(const FloatRows& values, int64_t row);

// Adds `source`'s rows from `from` on to `count` rows of `target` from `to` on.
void add_rows(const FloatRows& source, int64_t from, FloatRows& target, int64_t to, int64_t count);

// One row of random errors, of known size and unknown sign. Bit d of a key is the sign in draw d, so errors
// with equal keys go the same way in every draw.
class ErrorSources {
 public:
  explicit ErrorSources(int64_t count);
  void set(int64_t index, float size, uint32_t key) {
    sizes_[index] = size;
    keys_[index] = key;
  }
  // Adds draws 0 to `draws` - 1 to that many rows from `first` on, after multiplying those by `factor`.
  void add_draws(int draws, FloatRows& target, int64_t first, float factor = 1) const;

 private:
  std::vector<float> sizes_;
  std::vector<uint32_t> keys_;
};

// A key for ErrorSources. Values that differ only in sign or exponent round alike, and get the same one.
inline uint32_t draw_key(float value, uint32_t salt) {
  // The finalizer of SplitMix64.
  uint64_t mixed =
      (uint64_t{salt} << 32 | (float_bits(value) & (kF32SmallestNormalBits - 1))) + 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
  return static_cast<uint32_t>(mixed >> 32);
}

}  // namespace moecheck
