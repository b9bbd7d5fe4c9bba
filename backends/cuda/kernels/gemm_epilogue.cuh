// From a block's sums to its results: scales, bias and route weight in registers; then, one unit of tokens at
// a time, a transposition through shared memory, and activation and quantization along rows.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/gemm_job.cuh"
#include "kernels/quantize.cuh"
#include "kernels/shared_memory.cuh"

namespace cuda_backend {

// Sum i of a thread is of weight row lane / 4 + 8 * (i / 2 % 2) of its warp's 16, and of token
// 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <class Config>
struct Sums {
  typename Config::Sum of_tile[Config::kWarpgroupTiles][Config::kTokens / 2];
};

template <class Config>
struct alignas(16) Transposed {
  uint8_t of_token[Config::kUnit][Config::kRows * 2];
};

template <class Config>
class Epilogue {
 public:
  // `thread` counts among the multipliers, all of which must take part. `tile` is the block's first.
  __device__ __forceinline__ Epilogue(const GroupedGemm& args, const Job<Config>& job,
                                      Transposed<Config>& transposed, int tile, uint32_t thread)
      : args_(args), job_(job), transposed_(transposed), tile_(tile), thread_(thread) {}

  // Before the sums are made, so that run() does not wait for main memory.
  __device__ __forceinline__ void prefetch_factors() const {
    for (const float* values : {args_.weights.row_scales, args_.weights.row_bias}) {
      if (values != nullptr) prefetch(values + first_packed_row() + thread_ % Config::kRows);
    }
  }

  __device__ __forceinline__ void run(const Sums<Config>& sums) const {
    const int tokens = job_.tokens;
    Values values;
    for_each_unit(Config::kTokens, [&](int unit, int own, int i) {
      values[unit][own][i] = static_cast<float>(sums.of_tile[own][unit * kUnit / 2 + i]);
      if constexpr (Config::kCode == WeightCode::Nvfp4 && has_fp4_bits(Config::kCode, Config::kDtype))
        values[unit][own][i] *= args_.weights.restores_nvfp4 ? 1 : kNvfp4SumFactor;
    });
    apply_factors(tokens, values);
    if (args_.results.raw != nullptr) return store_raw(tokens, values);

    // Rounding all at once frees half the registers for the work along rows.
    Rounded rounded;
    for_each_unit(Config::kTokens, [&](int unit, int own, int i) {
      if (i % 2 != 0) return;
      rounded[unit][own][i / 8][i / 2 % 4] =
          pack_pair(Config::kDtype, values[unit][own][i], values[unit][own][i + 1]);
    });
    if (args_.activation.gate_table != nullptr) return activate_rows(tokens, rounded);
#pragma unroll 1
    for (int first = 0; first < tokens; first += kUnit) {
      // Warpgroups store their own rows, so with few tokens they need not wait for each other.
      transpose_unit(first / kUnit, rounded, Config::kPath == Path::FewTokens);
      store_rows(first, tokens - first);
    }
  }

 private:
  static constexpr int kUnit = Config::kUnit;
  static constexpr int kOwnTiles = Config::kWarpgroupTiles;
  static constexpr int kChunks = Config::kRows / kVector;
  using Values = float[Config::kMaxUnits][kOwnTiles][kUnit / 2];
  using RoundedUnit = uint32_t[kOwnTiles][kUnit / 16][4];
  using Rounded = RoundedUnit[Config::kMaxUnits];

  __device__ __forceinline__ uint32_t lane() const { return thread_ % kWarpSize; }
  __device__ __forceinline__ uint32_t warp() const { return thread_ / kWarpSize % 4; }
  __device__ __forceinline__ int block_tile(int own) const {
    return thread_ / kWarpgroupSize * kOwnTiles + own;
  }
  __device__ __forceinline__ int token_of(int i) const { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
  __device__ __forceinline__ int row_of(int own, int i) const {
    return block_tile(own) * kTileRows + warp() * 16 + lane() / 4 + i / 2 % 2 * 8;
  }
  __device__ __forceinline__ int64_t first_packed_row() const {
    return (int64_t{job_.expert} * args_.weights.tiles + tile_) * kTileRows;
  }
  __device__ __forceinline__ bool gated() const {
    return args_.activation.gate_table != nullptr && args_.activation.gated;
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_value(Visit visit) {
#pragma unroll
    for (int own = 0; own < kOwnTiles; ++own) {
#pragma unroll
      for (int i = 0; i < kUnit / 2; ++i) visit(own, i);
    }
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_unit(int tokens, Visit visit) {
#pragma unroll
    for (int unit = 0; unit < Config::kMaxUnits; ++unit) {
      if (unit == 0 || unit * kUnit < tokens) for_each_value([&](int own, int i) { visit(unit, own, i); });
    }
  }

  // Registers cannot be indexed, so each unit has a branch in which its number is a constant.
  template <int kCandidate = 0, class Visit>
  __device__ __forceinline__ static void with_unit(int unit, Visit visit) {
    if constexpr (kCandidate + 1 < Config::kMaxUnits) {
      if (unit != kCandidate) return with_unit<kCandidate + 1>(unit, visit);
    }
    visit(kCandidate);
  }

  __device__ __forceinline__ void apply_factors(int tokens, Values& values) const {
    const auto load_rows = [&](const float* packed, float (&of_row)[kOwnTiles][2]) {
      for_each_value([&](int own, int i) {
        if (i == 0 || i == 2) of_row[own][i / 2] = __ldg(packed + first_packed_row() + row_of(own, i));
      });
    };
    float of_row[kOwnTiles][2];
    if (Config::kRowScaled && args_.weights.row_scales != nullptr) {
      load_rows(args_.weights.row_scales, of_row);
      for_each_unit(tokens, [&](int unit, int own, int i) {
        values[unit][own][i] *= job_.scales[unit * kUnit + token_of(i)] * of_row[own][i / 2 % 2];
      });
    }
    if (args_.weights.row_bias != nullptr) {
      load_rows(args_.weights.row_bias, of_row);
      for_each_unit(tokens,
                    [&](int unit, int own, int i) { values[unit][own][i] += of_row[own][i / 2 % 2]; });
    }
    if ((args_.weigh_routed || args_.weigh_shared) && !args_.weigh_activated) {
      for_each_unit(tokens, [&](int unit, int own, int i) {
        values[unit][own][i] *= job_.weights[unit * kUnit + token_of(i)];
      });
    }
  }

  __device__ __forceinline__ void store_raw(int tokens, const Values& values) const {
    const GemmResults& results = args_.results;
#pragma unroll 1
    for (int first = 0; first < tokens; first += kUnit) {
      float chosen[kOwnTiles][kUnit / 2];
      with_unit(first / kUnit, [&](int unit) {
        for_each_value([&](int own, int i) {
          asm volatile("mov.f32 %0, %1;" : "=f"(chosen[own][i]) : "f"(values[unit][own][i]));
        });
      });
      for_each_value([&](int own, int i) {
        const int column = tile_ * kTileRows + row_of(own, i);
        if (first + token_of(i) >= tokens || column >= results.columns) return;
        results.raw[int64_t{job_.routes[first + token_of(i)]} * results.columns + column] = chosen[own][i];
      });
    }
  }

  // A gated token's row gets all the block's gates first, and then all its ups.
  __device__ __forceinline__ void transpose(const RoundedUnit& rounded) const {
#pragma unroll
    for (int own = 0; own < kOwnTiles; ++own) {
      const int tile = block_tile(own);
      const int chunk =
          gated() ? warp() / 2 * (kChunks / 2) + tile * 4 + warp() % 2 * 2 : tile * 8 + warp() * 2;
#pragma unroll
      for (int first = 0; first < kUnit; first += 16) {
        const int token = first + lane() / 16 * 8 + lane() % 8;
        store_transposed(
            shared_address(transposed_.of_token[token]) + swizzled(token, chunk + lane() / 8 % 2),
            rounded[own][first / 16]);
      }
    }
  }

  __device__ __forceinline__ void transpose_unit(int unit, const Rounded& rounded,
                                                 bool by_warpgroup = false) const {
    const int part = by_warpgroup ? thread_ / kWarpgroupSize : 0;
    const int threads = by_warpgroup ? kWarpgroupSize : Config::kMultiplierThreads;
    synchronize_part(part, threads);
    with_unit(unit, [&](int known) { transpose(rounded[known]); });
    synchronize_part(part, threads);
  }

  __device__ __forceinline__ Packed load_chunk(int token, int chunk) const {
    return load_aligned(transposed_.of_token[token] + swizzled(token, chunk));
  }

  __device__ __forceinline__ void store_rows(int first, int tokens) const {
    constexpr int kOwnChunks = kOwnTiles * kTileRows / kVector;
    constexpr int kPassTokens = kWarpgroupSize / kOwnChunks;
    constexpr int kPasses = kUnit / kPassTokens;
    const GemmResults& results = args_.results;
    const int chunk = thread_ / kWarpgroupSize * kOwnChunks + thread_ % kOwnChunks;
    const int first_token = thread_ % kWarpgroupSize / kOwnChunks;
    const int column = tile_ * kTileRows + chunk * kVector;
    if (column >= results.columns) return;
    Packed values[kPasses];
    int routes[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = pass * kPassTokens + first_token;
      values[pass] = load_chunk(token, chunk);
      routes[pass] = job_.routes[first + token];
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      store_if(pass * kPassTokens + first_token < tokens,
               results.values + column + int64_t{routes[pass]} * results.columns, values[pass]);
    }
  }

  // With many tokens a thread takes two vectors of a token, half a group apart, so that their latencies
  // overlap.
  static constexpr int kVectors = Config::kPath == Path::ManyTokens ? 2 : 1;
  static constexpr int kVectorsApart = kFp8Group / kVector / 2;

  __device__ __forceinline__ void activate_rows(int tokens, const Rounded& rounded) const {
    constexpr int kLanes = kChunks / kVectors;  // for each token, or half as many if gated
    const int gated_shift = args_.activation.gated ? 1 : 0;
    const int own = thread_ & ((kLanes >> gated_shift) - 1);
    const int chunk = own / kVectorsApart * kVectorsApart * kVectors + own % kVectorsApart;
    const int column = (tile_ * kTileRows >> gated_shift) + chunk * kVector;
    const int pass_tokens = min(Config::kMultiplierThreads / kLanes << gated_shift, kUnit);
    transpose_unit(0, rounded);
#pragma unroll 1
    for (int start = 0; start < tokens; start += pass_tokens) {
      const int end = min(start + pass_tokens, tokens);
      const uint32_t token = start + (thread_ << gated_shift) / kLanes;
      const int route = token < end ? job_.routes[token] : -1;
      Packed gates[kVectors];
      Packed ups[kVectors];
      Packed h[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        gates[i] = load_chunk(min(token, end - 1) % kUnit, chunk + i * kVectorsApart);
        ups[i] = load_chunk(min(token, end - 1) % kUnit, (chunk + i * kVectorsApart) | kChunks / 2);
      }
      const float* weight = args_.weigh_activated ? &job_.weights[min(token, end - 1)] : nullptr;
      activate(args_.activation, Config::kDtype, gates, ups, weight, h, [&] {
        if (Config::kMaxUnits > 1 && end < tokens && end % kUnit == 0) transpose_unit(end / kUnit, rounded);
      });
      store_activated(route, column, gates, ups, h);
    }
  }

  __device__ __forceinline__ void store_vectors(uint16_t* row, int column,
                                                const Packed (&vectors)[kVectors]) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int own = column + i * kVectorsApart * kVector;
      if (own < args_.results.columns) store_aligned(row + own, vectors[i]);
    }
  }

  // Threads without a route still take part in the shuffles.
  __device__ __forceinline__ void store_activated(int route, int column, const Packed (&gates)[kVectors],
                                                  const Packed (&ups)[kVectors],
                                                  Packed (&h)[kVectors]) const {
    const GemmResults& results = args_.results;
    if (results.used_columns < results.columns) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        h[i] = first_values(h[i], results.used_columns - column - i * kVectorsApart * kVector);
      }
    }
    const int64_t row = int64_t{route} * results.columns;
    if (route >= 0 && results.values != nullptr) store_vectors(results.values + row, column, h);
    if (route >= 0 && results.gate_up != nullptr) {
      store_vectors(results.gate_up + 2 * row, column, gates);
      store_vectors(results.gate_up + 2 * row + results.columns, column, ups);
    }
    if constexpr (Config::kBlockScaled && kVectors == 2) {
      if (results.codes == nullptr) return;
      const Floats low = unpack(Config::kDtype, h[0]);
      const Floats high = unpack(Config::kDtype, h[1]);
      const float scale = fp8_group_scale(
          largest_in_lanes<kVectorsApart>(fmaxf(largest_magnitude<1>(low), largest_magnitude<1>(high))));
      if (route < 0 || column >= results.columns) return;
      auto* codes = reinterpret_cast<uint2*>(results.codes + row + column);
      const float factor = __frcp_rn(scale);
      codes[0] = encode_e4m3(times(low, factor));
      codes[kVectorsApart] = encode_e4m3(times(high, factor));
      if (column % kFp8Group == 0) results.code_scales[uint64_t(row + column) / kFp8Group] = scale;
    }
  }

  const GroupedGemm& args_;
  const Job<Config>& job_;
  Transposed<Config>& transposed_;
  const int tile_;
  const uint32_t thread_;
};

}  // namespace cuda_backend
