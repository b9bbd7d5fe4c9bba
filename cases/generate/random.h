// Counter-based randomness: any draw can be had without those before it, on any thread.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace moecheck {

// A stream of draws, each named by an index. They use integer and single IEEE operations only.
class Random {
 public:
  explicit constexpr Random(uint64_t seed) : key_(mix(seed)) {}

  // Independent streams, by number or by purpose.
  constexpr Random operator[](int64_t index) const { return Random(bits(index)); }
  constexpr Random of(std::string_view purpose) const {
    uint64_t key = key_;
    for (const char letter : purpose) key = (key ^ static_cast<uint8_t>(letter)) * 0x100000001B3;  // FNV-1a
    return Random(key);
  }

  constexpr uint64_t bits(int64_t index) const {
    return mix(key_ + (static_cast<uint64_t>(index) + 1) * 0x9E3779B97F4A7C15);
  }
  // Draws an integer from 0 to count - 1, for a count up to 2^32.
  constexpr int64_t below(int64_t index, int64_t count) const {
    return static_cast<int64_t>(((bits(index) >> 32) * static_cast<uint64_t>(count)) >> 32);
  }
  constexpr bool one_in(int64_t index, int64_t count) const { return below(index, count) == 0; }
  constexpr float sign(int64_t index) const {
    return static_cast<float>(1 - 2 * static_cast<int>(bits(index) & 1));
  }
  // Draws a number in [0, 1).
  constexpr float uniform(int64_t index) const { return static_cast<float>(bits(index) >> 40) * 0x1p-24F; }
  // Draws a factor in [1/2, 2), with half of the draws below 1.
  constexpr float gain(int64_t index) const {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(0.5F) + static_cast<uint32_t>(bits(index) >> 40));
  }

  // Nearly normal: the sum of twelve uniform draws.
  constexpr float normal(int64_t index) const {
    const int32_t sum =
        field_sum(bits(3 * index)) + field_sum(bits(3 * index + 1)) + field_sum(bits(3 * index + 2));
    return static_cast<float>(sum) * 0x1p-15F;
  }
  // A bell of variance 1, one draw in 16 of which is three times as wide.
  constexpr float heavy(int64_t index) const {
    const uint64_t draw = bits(index);
    constexpr float kUnit = 0x1p-15F * 1.4142135F;
    return static_cast<float>(field_sum(draw)) * ((draw >> 60) == 0 ? 3 * kUnit : kUnit);
  }

 private:
  // The output function of SplitMix64 (Steele, Lea and Flood, 2014).
  static constexpr uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }
  // Four fields of 15 bits, centred on 0.
  static constexpr int32_t field_sum(uint64_t draw) {
    constexpr uint64_t kField = 0x7FFF;
    const uint64_t sum =
        (draw & kField) + (draw >> 15 & kField) + (draw >> 30 & kField) + (draw >> 45 & kField);
    return static_cast<int32_t>(sum) - static_cast<int32_t>(2 * kField);
  }

  uint64_t key_;
};

}  // namespace moecheck
