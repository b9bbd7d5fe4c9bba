#include "confirm/tiles.h"

#include <cmath>
#include <random>

#include "reference/gemm/unit_models.h"

namespace moecheck::confirm {
namespace {

// Each tile draws its own character, and then its values.
class TileMaker {
 public:
  TileMaker(const Format& format, uint64_t seed) : format_(format), random_(seed) {}

  Tile make() {
    Tile tile{};
    if (format_.kind == FormatKind::Integer) {
      fill_with_bits(tile);
      // Some sums start within one step's reach of the limits of int32.
      for (auto& row : tile.sums) row[0] = row[1] = 0x80000000 + between(-50000, 50000);
    } else if (one_in(8)) {
      fill_with_bits(tile);
    } else {
      fill_with_numbers(tile);
    }
    return tile;
  }

 private:
  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }

  void fill_with_bits(Tile& tile) {
    const auto fill = [&](auto& rows) {
      for (auto& row : rows) {
        for (uint32_t& word : row) word = random_();
      }
    };
    fill(tile.a);
    fill(tile.b);
    fill(tile.sums);
  }

  void fill_with_numbers(Tile& tile) {
    const int lowest = format_.min_exponent() - format_.mantissa_bits;
    const int highest = std::ilogb(max_value(format_));
    const bool extreme = one_in(2);
    const int a_exponent = extreme ? between(lowest, highest) : 0;
    int b_exponent = extreme ? between(lowest, highest) : 0;
    // Products near the bottom of fp32 show a unit's lowest alignment.
    if (extreme && one_in(3)) b_exponent = std::clamp(between(-150, -120) - a_exponent, lowest, highest);
    for (uint32_t* row : tile.a) fill_row(row, a_exponent, true);
    for (uint32_t* row : tile.b) fill_row(row, b_exponent, false);
    for (auto& row : tile.sums) {
      for (uint32_t& sum : row) {
        const int offset = one_in(2) ? between(-2, 6) : between(-30, 30);
        sum = one_in(4) ? 0 : code(kF32, a_exponent + b_exponent + offset);
      }
    }
  }

  // In a cancelling tile, words repeat in pairs, with opposite signs in `a`.
  void fill_row(uint32_t* row, int exponent, bool is_a) {
    const uint32_t signs = format_.bits == 16 ? 0x80008000 : 0x80808080;
    for (int word = 0; word < Tile::kWords; ++word) {
      if (cancelling_ && word % 2 == 1 && !one_in(8)) {
        row[word] = row[word - 1] ^ (is_a ? signs : 0);
        continue;
      }
      for (int shift = 0; shift < 32; shift += format_.bits) {
        if (!sparse_ || one_in(3)) row[word] |= code(format_, exponent - between(0, spread_)) << shift;
      }
    }
  }

  uint32_t code(const Format& format, int exponent) {
    // Significands near 2, all of one sign, need the top bit of a unit's adder.
    const int fraction =
        carrying_ ? (1 << 23) - (between(1, 2) << (23 - format.mantissa_bits)) : between(0, (1 << 23) - 1);
    const double size = std::ldexp((1 << 23) + fraction, exponent - 23);
    return encode(format, carrying_ || one_in(2) ? size : -size, Overflow::Saturate);
  }

  const Format& format_;
  std::mt19937_64 random_;
  bool carrying_ = one_in(8);
  bool cancelling_ = one_in(4);
  bool sparse_ = one_in(4);
  int spread_ = carrying_ ? 0 : 1 << between(0, 4);
};

}  // namespace

Tile hard_tile(const Format& format, uint64_t seed) { return TileMaker(format, seed).make(); }

std::vector<float> row_values(const Format& format, const uint32_t* row, int depth) {
  std::vector<float> values(depth);
  for (int k = 0; k < depth; ++k) {
    const int bit = k * format.bits;
    values[k] = decode(format, row[bit / 32] >> bit % 32 & ((1U << format.bits) - 1));
  }
  return values;
}

Tile multiply_tile(const MatrixUnit& unit, const Format& format, int depth, Tile tile) {
  std::array<std::vector<float>, Tile::kColumns> columns;
  for (int n = 0; n < Tile::kColumns; ++n) columns[n] = row_values(format, tile.b[n], depth);
  for (int m = 0; m < Tile::kRows; ++m) {
    const std::vector<float> row = row_values(format, tile.a[m], depth);
    for (int n = 0; n < Tile::kColumns; ++n) {
      const ChainOperand a{&format, row};
      const ChainOperand b{&format, columns[n]};
      uint32_t& sum = tile.sums[m][n];
      sum = unit.integer() ? run_integer_chain(unit, a, b, static_cast<int32_t>(sum))
                           : std::bit_cast<int32_t>(run_chain(unit, a, b, std::bit_cast<float>(sum)));
    }
  }
  return tile;
}

}  // namespace moecheck::confirm
