// Holds the lane maps to AMD's statements of them, which kernels/lane_maps.h cites. AMD says where each
// element lies, and the kernels ask what each lane holds, so neither side is a copy of the other.
#include "kernels/lane_maps.h"

#include <gtest/gtest.h>

#include <array>

namespace hip_backend {
namespace {

using enum Element;
using enum Target;

// Of an element of line 0. That of line i is i lanes further on.
struct Place {
  int lane;
  int gpr;
  int low_bit;
};

template <class Map>
void expect_places(int depth, Place (*place_of)(int k)) {
  // So the elements fill every register, and no other place is left to check.
  ASSERT_EQ(sizeof(typename Map::Registers) * 8 * kWaveLanes, size_t{16} * depth * Map::kBits);
  for (int line = 0; line < 16; ++line) {
    for (int k = 0; k < depth; ++k) {
      const Place place = place_of(k);
      const int index = (32 * place.gpr + place.low_bit) / Map::kBits;
      ASSERT_EQ(line_of(place.lane + line), line);
      ASSERT_EQ(Map::k_of(place.lane + line, index), k);
      typename Map::Registers registers{};
      registers.word[place.gpr] = 5U << place.low_bit;
      ASSERT_EQ(registers.template field<Map::kBits>(index), 5U) << "k = " << k;
    }
  }
}

template <class Mfma>
void expect_operands(int depth, Place (*place_in_a)(int k), Place (*place_in_b)(int k) = nullptr) {
  EXPECT_EQ(Mfma::kDepth, depth);
  expect_places<typename Mfma::A>(depth, place_in_a);
  expect_places<typename Mfma::B>(depth, place_in_b != nullptr ? place_in_b : place_in_a);
}

// The calculator's formulas for v_mfma_f32_16x16x16_bf16 and _f16.
TEST(LaneMaps, Cdna3SixteenBitOperands) {
  const auto place = [](int k) { return Place{16 * (k / 4), k / 2 % 2, 16 * (k % 2)}; };
  expect_operands<Instruction<Gfx942, Bf16>>(16, place);
  expect_operands<Instruction<Gfx942, Fp16>>(16, place);
}

// Those for v_mfma_f32_16x16x32_fp8_fp8 and v_mfma_i32_16x16x32_i8.
TEST(LaneMaps, Cdna3EightBitOperands) {
  const auto place = [](int k) { return Place{16 * (k / 8), k / 4 % 2, 8 * (k % 4)}; };
  expect_operands<Instruction<Gfx942, E4m3Fnuz>>(32, place);
  expect_operands<Instruction<Gfx942, Int8>>(32, place);
}

// The calculator's formula for all four. For CDNA4, `mfma_type` has the same one group of four results.
TEST(LaneMaps, Results) {
  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 16; ++j) {
      const int lane = 16 * (i / 4) + j;
      EXPECT_EQ(result_row(lane, i % 4), i);
      EXPECT_EQ(line_of(lane), j);
    }
  }
}

// `mfma_type` has four blocks of 16 threads, with a k_per_blk of 8 for 16-bit operands and of 16 for int8.
TEST(LaneMaps, Cdna4UnscaledOperands) {
  const auto place = [](int k) { return Place{16 * (k / 8), k % 8 / 2, 16 * (k % 2)}; };
  expect_operands<Instruction<Gfx950, Bf16>>(32, place);
  expect_operands<Instruction<Gfx950, Fp16>>(32, place);
  expect_operands<Instruction<Gfx950, Int8>>(
      64, [](int k) { return Place{16 * (k / 16), k % 16 / 4, 8 * (k % 4)}; });
}

// From the table for FP8: the lane and the register at which K0, K16, ... K112 start.
Place place_of_fp8(int k) {
  constexpr std::array<Place, 8> kStarts{
      {{0, 0}, {16, 0}, {32, 0}, {48, 0}, {0, 4}, {16, 4}, {32, 4}, {48, 4}}};
  return {kStarts.at(k / 16).lane, kStarts.at(k / 16).gpr + k % 16 / 4, 8 * (k % 4)};
}

// From the table for FP4: K0, K32, K64 and K96 start in register 0 of lanes 0, 16, 32 and 48.
Place place_of_fp4(int k) { return {16 * (k / 32), k % 32 / 8, 4 * (k % 8)}; }

TEST(LaneMaps, Cdna4ScaledOperands) {
  expect_operands<Instruction<Gfx950, E4m3>>(128, place_of_fp8);
  expect_operands<Instruction<Gfx950, E2m1>>(128, place_of_fp4);
  expect_operands<Instruction<Gfx950, E2m1, E4m3>>(128, place_of_fp4, place_of_fp8);
}

// load_mx_A_row_major gives thread t the scale in row t % 16 and column t / 16, whatever the format.
TEST(LaneMaps, Cdna4Scales) {
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 128 / kMicroBlock; ++column) {
      EXPECT_EQ(line_of(16 * column + row), row);
      EXPECT_EQ(scale_block(16 * column + row), column);
    }
  }
}

}  // namespace
}  // namespace hip_backend
