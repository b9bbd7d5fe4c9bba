// The sums that a multiplier thread holds, and the first half of the epilogue: their scales, bias and route
// weight, and their way into shared memory. The matrix unit waits meanwhile, so every instruction counts.
#pragma once

#include "kernels/gemm_job.cuh"
#include "kernels/shared_memory.cuh"

namespace cuda_backend {

// Rounded sums of a run of tokens. A gated token's row has all the block's gates first, and then its ups.
template <class Config>
struct alignas(16) StagedRun {
  static constexpr int kTokens = Config::kTokens < 32 ? Config::kTokens : 32;
  static constexpr int kVectors = Config::kRows / kVector;

  Packed of_token[kTokens][kVectors + 1];  // the padding puts eight tokens into different banks
};

// An *octet* is eight tokens, or eight weight rows. A warp has an 8x8 matrix of sums for each of its token
// octets and row octets, and each lane has a pair of that: two tokens of one row, or with Config::kTokensOnM
// two rows of one token. In a gated tile, even row octets are gates, and odd ones their ups.
//
// `thread` counts among the multipliers, and `tile` is the block's first.
template <class Config>
class Sums {
 public:
  using Sum = typename Config::Sum;
  static constexpr int kTokenOctets = Config::kTokensOnM ? 2 : Config::kTokens / 8;
  static constexpr int kRowOctets = Config::kTokensOnM ? Config::kRows / 8 : 2 * Config::kWarpgroupTiles;
  static constexpr int kCount = 2 * kTokenOctets * kRowOctets;
  // Of this thread. With Config::kTokensOnM it has half of one.
  static constexpr int kRuns = Config::kTokensOnM ? 1 : Config::kTokens / StagedRun<Config>::kTokens;

  // In the matrix unit's order.
  __device__ __forceinline__ Sum* of_tile(int own) { return all_ + own * kCount / Config::kWarpgroupTiles; }

  __device__ __forceinline__ static int token(uint32_t thread, uint32_t token_octet, int half) {
    if (Config::kTokensOnM) return thread / kWarpSize * 16 + token_octet * 8 + thread % kWarpSize / 4;
    return token_octet * 8 + thread % 4 * 2 + half;
  }

  // Before the sums are made, so that apply_factors() does not wait for main memory.
  __device__ __forceinline__ static void prefetch_factors(const GroupedGemm& args, const Job<Config>& job,
                                                          int tile, uint32_t thread) {
    if (args.weights.row_scales == nullptr && args.weights.row_bias == nullptr) return;
    for (const float* values : {args.weights.row_scales, args.weights.row_bias}) {
      if (values != nullptr) prefetch(values + first_packed_row(args, job, tile) + thread % Config::kRows);
    }
  }

  // In place. Integer sums hold the bits of floats from then on.
  __device__ __forceinline__ void apply_factors(const GroupedGemm& args, const Job<Config>& job, int tokens,
                                                int tile, uint32_t thread) {
    if constexpr (Config::kCode == WeightCode::Int8)
      change(tokens, [](float bits, int, int, int) { return static_cast<float>(__float_as_int(bits)); });
    if constexpr (Config::kCode == WeightCode::Nvfp4 && has_fp4_bits(Config::kCode, Config::kDtype)) {
      if (!args.weights.restores_nvfp4)
        change(tokens, [](float sum, int, int, int) { return sum * kNvfp4SumFactor; });
    }
    const auto of_row = [&](const float* packed, int row_octet, int half) {
      return __ldg(packed + first_packed_row(args, job, tile) + row(thread, 0, 0) + row(0, row_octet, half));
    };
    if (Config::kRowScaled && args.weights.row_scales != nullptr) {
      change(tokens, [&](float sum, int token_octet, int row_octet, int half) {
        return sum * (job.scales[token(thread, token_octet, half)] *
                      of_row(args.weights.row_scales, row_octet, half));
      });
    }
    if (args.weights.row_bias != nullptr) {
      change(tokens, [&](float sum, int, int row_octet, int half) {
        return sum + of_row(args.weights.row_bias, row_octet, half);
      });
    }
    if ((args.weigh_routed || args.weigh_shared) && !args.weigh_activated) {
      change(tokens, [&](float sum, int token_octet, int, int half) {
        return sum * job.weights[token(thread, token_octet, half)];
      });
    }
  }

  // Registers cannot be indexed, so each round stores the front of the array and moves it to the back.
  __device__ __forceinline__ void store_raw(const GemmResults& results, const Job<Config>& job, int tile,
                                            uint32_t thread) {
    constexpr int kRound = 8;
#pragma unroll 1
    for (uint32_t first = 0; first < kCount; first += kRound) {
      Sum front[kRound];
#pragma unroll
      for (uint32_t i = 0; i < kRound; ++i) {
        front[i] = all_[i];
        const int own_token = token(thread, token_octet_of(first + i), i % 2);
        const int column = tile * kTileRows + row(thread, row_octet_of(first + i), i % 2);
        if (own_token < job.tokens && column < results.columns)
          results.raw[int64_t{job.routes[own_token]} * results.columns + column] = bit_cast<float>(front[i]);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) all_[i] = i + kRound < kCount ? all_[i + kRound] : front[i % kRound];
    }
  }

  // Where this lane stores, counted from the start of a StagedRun.
  class Place {
   public:
    __device__ __forceinline__ Place(bool gated, uint32_t thread) : octet_bytes_(gated ? 8 : 16) {
      // Lane 8i + t gives the address of token t of matrix i.
      const uint32_t octet = row(thread / kWarpSize * kWarpSize, thread / 8 % kAtOnce, 0) / 8;
      const uint32_t vector = gated ? octet / 2 + octet % 2 * (StagedRun<Config>::kVectors / 2) : octet;
      const uint32_t token = thread % 8 + (Config::kTokensOnM ? thread / kWarpSize % 2 * 16 : 0);
      first_ = token * kPitch + vector * sizeof(Packed);
    }

    __device__ __forceinline__ uint32_t of(int token_octet, int row_octet) const {
      return first_ + token_octet * 8 * kPitch + row_octet * octet_bytes_;
    }

   private:
    static constexpr int kPitch = sizeof(StagedRun<Config>::of_token[0]);

    uint32_t first_;
    uint32_t octet_bytes_;
  };

  __device__ __forceinline__ void stage(int run, const Place& place, StagedRun<Config>& staged) const {
#pragma unroll
    for (int octet = 0; octet < kRunOctets; ++octet) {
#pragma unroll
      for (int first = 0; first < kRowOctets; first += kAtOnce) {
        uint32_t matrices[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const Sum* pair = all_ + index(run * kRunOctets + octet, first + i);
          matrices[i] = pack_pair(Config::kDtype, bit_cast<float>(pair[0]), bit_cast<float>(pair[1]));
        }
        store_matrices<!Config::kTokensOnM>(shared_address(&staged) + place.of(octet, first), matrices);
      }
    }
  }

 private:
  static constexpr int kRunOctets = kTokenOctets / kRuns;
  static constexpr int kAtOnce = kRowOctets < 4 ? kRowOctets : 4;

  __device__ __forceinline__ static int index(int token_octet, int row_octet) {
    if (Config::kTokensOnM) return 4 * row_octet + 2 * token_octet;
    return row_octet / 2 * 4 * kTokenOctets + 4 * token_octet + row_octet % 2 * 2;
  }
  __device__ __forceinline__ static uint32_t token_octet_of(uint32_t index) {
    return Config::kTokensOnM ? index / 2 % 2 : index / 4 % kTokenOctets;
  }
  __device__ __forceinline__ static uint32_t row_octet_of(uint32_t index) {
    return Config::kTokensOnM ? index / 4 : index / (4 * kTokenOctets) * 2 + index / 2 % 2;
  }

  __device__ __forceinline__ static int row(uint32_t thread, uint32_t row_octet, int half) {
    if (Config::kTokensOnM) return row_octet * 8 + thread % 4 * 2 + half;
    const int tile = thread / kWarpgroupSize * Config::kWarpgroupTiles + row_octet / 2;
    return tile * kTileRows + thread / kWarpSize % 4 * 16 + row_octet % 2 * 8 + thread % kWarpSize / 4;
  }

  __device__ __forceinline__ static int64_t first_packed_row(const GroupedGemm& args, const Job<Config>& job,
                                                             int tile) {
    return (int64_t{job.expert} * args.weights.tiles + tile) * kTileRows;
  }

  // Each sum of a run that has tokens becomes changed(sum, token_octet, row_octet, half).
  template <class Changed>
  __device__ __forceinline__ void change(int tokens, Changed changed) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run > 0 && run * StagedRun<Config>::kTokens >= tokens) break;
#pragma unroll
      for (int i = 0; i < kCount / kRuns; ++i) {
        const int token_octet = run * kRunOctets + i / 2 % kRunOctets;
        const int row_octet = i / 2 / kRunOctets;
        Sum& sum = all_[index(token_octet, row_octet) + i % 2];
        sum = bit_cast<Sum>(changed(bit_cast<float>(sum), token_octet, row_octet, i % 2));
      }
    }
  }

  Sum all_[kCount] = {};
};

}  // namespace cuda_backend
