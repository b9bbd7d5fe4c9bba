// Units that align a step's products to the largest exponent, cut them, and add them as integers.
//
// A first pass finds that exponent with byte arithmetic. A second multiplies in fp32, which is exact, scales
// by a power of two, and converts to int32: the conversion's truncation is the unit's.
#pragma once

#include "reference/gemm/simd/kernel.h"

namespace moecheck::MOECHECK_SIMD {

class AligningKernel : public Kernel {
 public:
  using Kernel::Kernel;

  void prepare(Side side, const Chunk& chunk, const Strip& /*previous*/, Strip& strip) const override {
    const bool scaled = operand(side).block_scales == BlockScales::InUnit;

    U32 largest{};
    U32 below_smallest = ~U32{};
    for (int first = 0; first < chunk.padded; first += kScaleLength) {
      F32 least = splat(least_normal(*operand(side).format));
      if (scaled) {
        const F32 scale = strip.block_scales[first / kScaleLength];
        for (int k = first; k < first + kScaleLength; ++k) strip.values[k] *= scale;
        least *= scale;
        largest = max(largest, as<U32>(least));
      }
      const U8 least_fields = least_exponent_fields(least);
      for (int k = first; k < first + kScaleLength; k += 4) {
        MOECHECK_UNROLL
        for (int i = 0; i < 4; ++i) {
          const U32 bits = as<U32>(magnitude(strip.values[k + i]));
          largest = max(largest, bits);
          below_smallest = min(below_smallest, bits - 1);
        }
        strip.exponents[k / 4] = exponent_bytes(&strip.values[k], least_fields);
      }
    }
    strip.largest = largest;
    strip.below_smallest = below_smallest;
  }

 protected:
  // A value's byte is its exponent plus kByteBias, or 0 for a zero. Up to kHighest, two bytes add without
  // overflow, and a product with a zero seems to have at most the exponent kFloor. So an alignment above
  // kFloor is right. One at kFloor is too unless a value is below kLowest, as only zeros then reach it.
  static constexpr int kByteBias = 104;
  static constexpr int kHighest = 23;
  static constexpr int kFloor = kHighest - kByteBias;
  static constexpr int kLowest = kFloor / 2;
  static constexpr uint32_t kEveryByte = 0x01010101;
  static_assert(kFloor == kLowestVectorAlignment);

  // In every byte, the exponent field that values below `least` count as having.
  static U8 least_exponent_fields(F32 least) {
    return as<U8>(max(as<U32>(least) >> kFractionBits, splat(uint32_t{kBias - kByteBias})) * kEveryByte);
  }

  // Of four values.
  [[gnu::always_inline]] static U32 exponent_bytes(const F32* values, U8 least_fields) {
    U32 fields = (as<U32>(values[3]) << 1) & 0xFF000000;
    MOECHECK_UNROLL
    for (int i = 0; i < 3; ++i)
      fields |= (as<U32>(values[i]) >> (kFractionBits - 8 * i)) & (0xFFU << (8 * i));
    const U8 bytes = max(as<U8>(fields), least_fields) - (kBias - kByteBias);
    return as<U32>(as<U8>(fields) == 0 ? U8{} : bytes);
  }

  // For each strip, a float whose exponent is that of the largest product of these columns, or kFloor.
  // Columns come in words of four. `wanted` can leave out some bytes of each, which then count as zeros.
  [[gnu::always_inline]] static void find_exponents(const Strip& a, size_t row, const Panel& b, int first,
                                                    int count, U32 (&found)[kPanelStrips],
                                                    uint32_t wanted = ~0U) {
    U8 largest[kPanelStrips];
    MOECHECK_UNROLL
    for (U8& bytes : largest) bytes = U8{} + (kFloor + 2 * kByteBias);
    MOECHECK_UNROLL
    for (int word = 0; word < count / 4; ++word) {
      const U8 left = as<U8>(splat(a.exponents[first / 4 + word][row] & wanted));
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        largest[s] = max(largest[s], left + as<U8>(b[s].exponents[first / 4 + word]));
      }
    }
    MOECHECK_UNROLL
    for (int s = 0; s < kPanelStrips; ++s) {
      const U8 pairs = max(largest[s], as<U8>(as<U32>(largest[s]) << 8));
      const U32 top = max(as<U32>(pairs), as<U32>(pairs) << 16);
      found[s] = (top >> 1) - ((2 * kByteBias - kBias) << kFractionBits);
    }
  }

  // 2^(bits - E), which makes the last bit kept a unit, and its inverse. `alignment` is 2^E.
  static F32 factor(U32 alignment, int bits) {
    return as<F32>(bits_of_power(bits) + bits_of_power(0) - alignment);
  }
  static F32 quantum(U32 alignment, int bits) { return as<F32>(alignment - (bits << kFractionBits)); }

  // The caller sees to it that int32 can hold these sums.
  [[gnu::always_inline]] static void sum_products(const Strip& a, size_t row, const Panel& b, int first,
                                                  int count, const F32 (&factors)[kPanelStrips],
                                                  U32 (&sums)[kPanelStrips]) {
    MOECHECK_PRAGMA(GCC unroll 2)
    for (int k = first; k < first + count; ++k) {
      const F32 left = splat(a.values[k][row]);
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) sums[s] += to_integer(left * b[s].values[k] * factors[s]);
    }
  }

  // The lanes for which this chunk's values were out of range.
  static I32 out_of_range(const Strip& a, size_t row, const Strip& b, U32 lowest_alignment) {
    const U32 largest = max(b.largest, splat(a.largest[row]));
    const U32 smallest = min(b.below_smallest, splat(a.below_smallest[row]));
    const U32 doubtful = lowest_alignment > bits_of_power(kFloor) ? ~U32{} : smallest;
    return (doubtful < bits_of_power(kLowest) ? ~U32{} : largest) >= bits_of_power(kHighest + 1);
  }

  // Within each step, the columns whose position has this bit clear come first.
  ColumnOrder split_steps_by(int bit) const {
    ColumnOrder order;
    const int step = unit().step;
    for (int k = 0; k < kChunkLength; ++k) {
      const int within = k % step;
      order[k] = k - within + ((within & bit) != 0 ? step / 2 : 0) + within / (2 * bit) * bit + within % bit;
    }
    return order;
  }
};

// NVIDIA's truncated sum of `Step` products. A widened unit is two such steps, once its columns are
// reordered.
template <int Step, int AlignedBits>
class TruncatingKernel final : public AligningKernel {
 public:
  using AligningKernel::AligningKernel;

  ColumnOrder column_order() const override {
    return unit().step == Step ? plain_order() : split_steps_by(2);
  }

  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    const bool late_add = unit().algorithm == UnitAlgorithm::WidenedLateAdd;
    const int length = static_cast<int>(round_up(chunk.length, unit().step));
    for (size_t row = 0; row < rows.size(); ++row) {
      if (!late_add) {
        run_steps(a, row, b, 0, length, rows[row].chain, rows[row].part);
        continue;
      }
      for (int first = 0; first < length; first += 2 * Step) {
        F32 alone[kPanelStrips] = {};
        run_steps(a, row, b, first, first + 2 * Step, alone, rows[row].part);
        for (int s = 0; s < kPanelStrips; ++s) rows[row].chain[s] += alone[s];
      }
    }
  }

 private:
  static constexpr int kResultBits = std::min(AlignedBits, kFractionBits);
  // Each product is below 4 * 2^AlignedBits, and the accumulator below half of that.
  static constexpr int64_t kProductsBound = int64_t{Step} << (AlignedBits + 2);
  static constexpr bool kFitsFloat = 2 * kProductsBound <= (1 << 24);
  static constexpr bool kTwoSums = kProductsBound > (int64_t{1} << 31);
  // With AVX-512 one conversion does for sums that fit int32. Those that may not are rare, and are given up.
  static constexpr bool kConvertsOnce = kLanes == 16 && !kTwoSums && !kFitsFloat;
  static constexpr float kMayHaveWrapped = 0x1p31F - 0x1p27F;

  // x + y + z, cut toward zero to the result's precision.
  [[gnu::always_inline]] static F32 cut_sum(U32 x, U32 y, U32 z, [[maybe_unused]] F32& peak) {
    if constexpr (kFitsFloat) return keep_fraction_bits(to_float(x + z), kResultBits);
#if MOECHECK_SIMD_BYTES == 64
    if constexpr (kConvertsOnce) {
      constexpr int kLargerMagnitude = 0b1011;
      const F32 sum = _mm512_cvt_roundepi32_ps(as<Raw>(x + z), _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
      peak = _mm512_range_ps(peak, sum, kLargerMagnitude);
      return sum;
    }
#endif
    F64 halves[2];
    MOECHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const F64 products = kTwoSums ? widen(x, half) + widen(y, half) : widen(x, half);
      halves[half] = keep_fraction_bits(products + widen(z, half), kResultBits);
    }
    return narrow(halves[0], halves[1]);
  }

  static void run_steps(const Strip& a, size_t row, const Panel& b, int begin, int end, F32* chain,
                        F32* part) {
    F32 c[kPanelStrips];
    F32 peak{};
    U32 lowest = ~U32{};
    MOECHECK_UNROLL
    for (int s = 0; s < kPanelStrips; ++s) c[s] = chain[s];
    for (int first = begin; first < end; first += Step) {
      U32 alignment[kPanelStrips];
      F32 factors[kPanelStrips];
      find_exponents(a, row, b, first, Step, alignment);
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        alignment[s] = max(alignment[s], as<U32>(magnitude(c[s]))) & kExponentBits;
        lowest = min(lowest, alignment[s]);
        factors[s] = factor(alignment[s], AlignedBits);
      }
      U32 sums[kPanelStrips] = {};
      U32 later_sums[kPanelStrips] = {};
      sum_products(a, row, b, first, kTwoSums ? Step / 2 : Step, factors, sums);
      if constexpr (kTwoSums) sum_products(a, row, b, first + Step / 2, Step / 2, factors, later_sums);
      MOECHECK_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) {
        c[s] = cut_sum(sums[s], later_sums[s], to_integer(c[s] * factors[s]), peak) *
               quantum(alignment[s], AlignedBits);
      }
    }
    MOECHECK_UNROLL
    for (int s = 0; s < kPanelStrips; ++s) {
      chain[s] = c[s];
      const F32 kept = peak >= kMayHaveWrapped ? undecided() : part[s];
      part[s] = out_of_range(a, row, b[s], lowest) != 0 ? undecided() : kept;
    }
  }
};

// AMD's sum, which rounds down when it aligns its `Parts` of 8 products, and then the accumulator.
template <int Parts>
class RoundDownKernel final : public AligningKernel {
 public:
  using AligningKernel::AligningKernel;

  ColumnOrder column_order() const override { return Parts == 1 ? plain_order() : split_steps_by(1); }

  void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                  std::span<RowSums> rows) const override {
    for (size_t row = 0; row < rows.size(); ++row) {
      U32 lowest = ~U32{};
      for (int first = 0; first < chunk.length; first += Parts * kPartLength) {
        U32 alignment[Parts][kPanelStrips];
        U32 sums[Parts][kPanelStrips] = {};
        for (int part = 0; part < Parts; ++part) {
          F32 factors[kPanelStrips];
          find_exponents(a, row, b, first + part * kPartLength, kPartLength, alignment[part]);
          MOECHECK_UNROLL
          for (int s = 0; s < kPanelStrips; ++s) {
            alignment[part][s] &= kExponentBits;
            lowest = min(lowest, alignment[part][s]);
            factors[s] = factor(alignment[part][s], kAlignedBits);
          }
          sum_products(a, row, b, first + part * kPartLength, kPartLength, factors, sums[part]);
        }
        for (int s = 0; s < kPanelStrips; ++s)
          rows[row].chain[s] = add(alignment, sums, s, rows[row].chain[s]);
      }
      for (int s = 0; s < kPanelStrips; ++s) {
        rows[row].part[s] = out_of_range(a, row, b[s], lowest) != 0 ? undecided() : rows[row].part[s];
      }
    }
  }

 private:
  static constexpr int kPartLength = 8;
  static constexpr int kAlignedBits = 24;
  static constexpr int kSumBits = 32;  // below the alignment
  static constexpr int kNormalizedBits = 31;

  // `value`, a multiple of 2^(from - 24), rounded down to one of 2^(to - 24 + gained).
  static U32 shift_down(U32 value, U32 from, U32 to, uint32_t gained) {
    const I32 places = as<I32>((to - from) >> kFractionBits) - static_cast<int>(gained);
    return as<U32>(as<I32>(value) >> min(max(places, I32{}), I32{} + 31));
  }

  static F32 add(const U32 (&alignment)[Parts][kPanelStrips], const U32 (&sums)[Parts][kPanelStrips], int s,
                 F32 c) {
    constexpr uint32_t kExtraBits = kSumBits - kAlignedBits;
    const U32 products = max(alignment[0][s], alignment[Parts - 1][s]);
    U32 sum{};
    for (int part = 0; part < Parts; ++part)
      sum += shift_down(sums[part][s], alignment[part][s], products, 0);
    const U32 top = max(products, as<U32>(binade(c)));
    sum = shift_down(sum, products, top, kExtraBits);
    const F32 sum_quantum = max(quantum(products, kAlignedBits), quantum(top, kSumBits));

    // Floats of 2^23 or more are whole, and the others convert without loss.
    const F32 scaled = c * factor(top, kAlignedBits);
    const F32 cut = to_float(to_integer(scaled));
    F32 kept = (cut > scaled ? cut - 1.0F : cut) * quantum(top, kAlignedBits);
    if constexpr (Parts == 2) kept = magnitude(scaled) < 0.5F ? F32{} : kept;
    F64 totals[2];
    MOECHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      totals[half] = keep_fraction_bits_down(widen(sum, half) * widen(sum_quantum, half) + widen(kept, half),
                                             kNormalizedBits);
    }
    const F32 result = narrow(totals[0], totals[1]);
    // Below the floor, the alignment would be the accumulator's own. A NaN from an earlier step stays too.
    const U32 bits = as<U32>(magnitude(c));
    return (bits == 0 ? splat(bits_of_power(0)) : bits) - bits_of_power(kFloor) >=
                   kExponentBits - bits_of_power(kFloor)
               ? undecided()
               : result;
  }
};

}  // namespace moecheck::MOECHECK_SIMD
