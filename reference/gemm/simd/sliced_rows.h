// How fixed_point.h finds the unit of a chunk, and cuts the rows of a into int16.
#pragma once

#include "reference/gemm/simd/exact_kernels.h"

namespace moecheck::MOECHECK_SIMD {

inline constexpr int64_t kMostSlicedRows = 128;

// Adding it rounds to a whole number of units, and leaves that number in the low bits.
inline F32 aligner_for(F32 unit) { return unit * 0x1.8p23F; }

inline U32 pair_of(F32 even, F32 odd) { return (as<U32>(even) & 0xFFFF) | as<U32>(odd) << 16; }

// What the rounding of a sum needs to know of its rows.
class RowExtents {
 public:
  RowExtents() { quantum_[0] = quantum_[1] = splat(kNoQuantum); }

  // The least unit under which the norm of these values, once rounded, is below 2^15.
  F32 open_chunk(const Strip& strip) {
    F32 squares[4] = {};
    for (int k = 0; k < kChunkLength; k += 4) {
      MOECHECK_UNROLL
      for (int i = 0; i < 4; ++i)
        squares[i] = multiply_add(strip.values[k + i], strip.values[k + i], squares[i]);
    }
    chunk_energy_ = ((squares[0] + squares[1]) + (squares[2] + squares[3])) * kRoom;
    const U32 field = as<U32>(magnitude(floored_energy())) >> kFractionBits;
    return as<F32>((((field + kBias) >> 1) - 14) << kFractionBits);
  }

  // `quantum` divides every value of the chunk, or is 0. `whole` says that the unit does.
  void close_chunk(F32 quantum, I32 whole, F32 scale) {
    const F32 energy = (chunk_energy_ == 0) & whole ? F32{} : floored_energy();
    for (int half = 0; half < 2; ++half) {
      const F64 scaled_energy = widen(energy, half) * widen(scale, half) * widen(scale, half);
      energy_[half] += scaled_energy;
      const F64 scaled_quantum = widen(quantum, half) * quantum_of(scale, half);
      quantum_[half] = min(quantum_[half], scaled_energy == 0 ? splat(kNoQuantum) : scaled_quantum);
    }
  }

  Extent extent(F32 row_scale) const { return extent_of(energy_, quantum_, row_scale); }

  static constexpr float kRoom = 1.002F;  // for the rounding of the values, and of their squares

 private:
  // Squares below the floor may have underflowed. A NaN stays.
  F32 floored_energy() const { return max(splat(0x1p-80F), chunk_energy_); }

  F32 chunk_energy_{};
  F64 energy_[2] = {};
  F64 quantum_[2];
};

// Reads a whole chunk, with zeros past the end of the rows.
inline void read_padded(const StripReader& reader, Chunk chunk, Strip& strip) {
  chunk.padded = kChunkLength;
  reader.read(chunk, strip);
}

// Some rows of a, cut up.
class SlicedRows {
 public:
  static constexpr float kLowUnit = 0x1p-14F;  // in units

  struct alignas(64) Slices {
    U32 high[kChunkLength / 2];
    F64 factor[2];    // the unit times the block's scale
    U32 has_low;      // a bit for each pair
    U32 has_rest[2];  // a bit for each value
    F32 unit;
    F32 scale;
    U32 low[kChunkLength / 2];
  };

  void read(const VectorJob& job, const Operand& a, int64_t first_row, int64_t rows) {
    groups_ = ceil_div(rows, kLanes);
    slices_.resize(std::max(slices_.size(), groups_ * job.chunks.size() + 1));  // the next is prefetched
    values_.resize(std::max(values_.size(), groups_ * job.chunks.size() * kChunkLength));
    extents_.resize(groups_);
    parallel_for(groups_, [&](int64_t group) {
      StripReader reader;
      reader.open(a, first_row + group * kLanes);
      RowExtents extents;
      Strip strip;
      for (size_t chunk = 0; chunk < job.chunks.size(); ++chunk) {
        read_padded(reader, job.chunks[chunk], strip);
        cut(strip, extents, slices_[chunk * groups_ + group]);
        for (int k = 0; k < kChunkLength; ++k)
          values_[(chunk * kChunkLength + k) * groups_ + group].lanes = strip.values[k];
      }
      extents_[group] = extents.extent(strip.row_scale);
    });
  }

  int64_t groups() const { return groups_; }
  const Slices* slices(size_t chunk) const { return &slices_[chunk * groups_]; }
  // Of all groups.
  const F32* column(size_t chunk, int k) const {
    return &values_[(chunk * kChunkLength + k) * groups_].lanes;
  }
  const Extent& extent(int64_t group) const { return extents_[group]; }

 private:
  struct alignas(sizeof(F32)) Column {
    F32 lanes;
  };

  static void cut(const Strip& strip, RowExtents& extents, Slices& slices) {
    // A norm of 2^16 will do on this side, if each value still fits.
    F32 largest{};
    U32 below_smallest = ~U32{};
    U32 any_bits{};
    for (const F32& value : strip.values) {
      largest = max(largest, magnitude(value));
      below_smallest = min(below_smallest, as<U32>(magnitude(value)) - 1);
      any_bits |= as<U32>(value);
    }
    F32 unit = extents.open_chunk(strip);
    unit = largest * RowExtents::kRoom < unit * 0x1p14F ? unit / 2 : unit;
    const F32 aligner = aligner_for(unit);
    const F32 low_aligner = aligner * kLowUnit;
    U32 has_low{};
    U32 has_rest[2] = {};
    for (int pair = 0; pair < kChunkLength / 2; ++pair) {
      F32 high[2];
      F32 low[2];
      MOECHECK_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int k = 2 * pair + i;
        high[i] = strip.values[k] + aligner;
        const F32 left_over = strip.values[k] - (high[i] - aligner);
        low[i] = left_over + low_aligner;
        has_rest[k / 32] |= as<U32>(low[i] - low_aligner != left_over) & (1U << (k % 32));
      }
      slices.high[pair] = pair_of(high[0], high[1]);
      slices.low[pair] = pair_of(low[0], low[1]);
      has_low |= as<U32>(slices.low[pair] != 0) & (1U << pair);
    }
    slices.has_low = has_low;
    slices.unit = unit;
    slices.scale = strip.block_scales[0];
    for (int half = 0; half < 2; ++half) {
      slices.has_rest[half] = has_rest[half];
      slices.factor[half] = widen(unit, half) * widen(slices.scale, half);
    }
    const I32 whole = (has_low | has_rest[0] | has_rest[1]) == 0;
    extents.close_chunk(whole ? unit : divisor_of(below_smallest + 1, any_bits), whole, slices.scale);
  }

  int64_t groups_ = 0;           // of kLanes rows
  std::vector<Slices> slices_;   // [chunk][group]
  std::vector<Column> values_;   // [chunk][column][group]
  std::vector<Extent> extents_;  // [group]
};

}  // namespace moecheck::MOECHECK_SIMD
