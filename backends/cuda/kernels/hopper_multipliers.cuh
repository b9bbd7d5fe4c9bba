// The warpgroups of the wgmma kernel that multiply. Every result is one walk along its row, so neither the
// path nor the batch changes a bit of it.
#pragma once

#include <utility>

#include "kernels/gemm_rows.cuh"
#include "kernels/hopper_memory.cuh"
#include "kernels/wgmma.cuh"

namespace cuda_backend {

// A lambda that issues wgmma must be inlined, however large it is.
#define MOECHECK_INLINED __attribute__((always_inline))

template <int... kIndices, class Visit>
__device__ __forceinline__ void unrolled(std::integer_sequence<int, kIndices...> /*indices*/, Visit visit) {
  (visit(std::integral_constant<int, kIndices>()), ...);
}

template <class Config>
class Multipliers {
 public:
  // Threads that read a stage themselves, not only through the matrix unit, each release it themselves.
  static constexpr bool kThreadsReadStages = Config::kBlockScaled || is_widened(Config::kCode);

  __device__ __forceinline__ Multipliers(const GroupedGemm& args, const BlockMemory<Config>& memory,
                                         int warpgroup, Sums<Config>& sums)
      : args_(args), memory_(memory), warpgroup_(warpgroup), sums_(sums) {}

  __device__ __forceinline__ void run() {
    memory_.template for_each_job<true>([&](const Job<Config>& job, Barrier& done) MOECHECK_INLINED {
      const bool variant =
          uniform(needs_variant<Config::kCode, Config::kDtype>(args_.weights, job.expert)) != 0;
      for (int tile = uniform(job.first_tile); tile < uniform(job.end_tile); tile += Config::kTiles) {
        Sums<Config>::prefetch_factors(args_, job, tile, thread());
        multiply(uniform(job.tokens), variant);
        finish(job, uniform(job.tokens), tile);
      }
      done.arrive();
    });
  }

 private:
  using Sum = typename Config::Sum;
  static constexpr int kOwnTiles = Config::kWarpgroupTiles;
  static constexpr MmaInput kInput = Config::kInput;

  // They are the block's last threads.
  __device__ __forceinline__ static uint32_t thread() {
    return fresh_thread_index() % Config::kMultiplierThreads;
  }

  __device__ __forceinline__ void finish(const Job<Config>& job, int tokens, int tile) {
    if constexpr (Config::kPath == Path::FewTokens) {
      write_results(args_, job, tokens, tile, sums_, memory_.staged());
    } else {
      constexpr int kRunTokens = StagedRun<Config>::kTokens;
      const uint32_t own = thread();
      const int first_run = Config::kTokensOnM ? uniform(own / (2 * kWarpSize)) : 0;
      if (first_run * kRunTokens >= tokens) return;
      sums_.apply_factors(args_, job, tokens, tile, own);
      if (args_.results.raw != nullptr) return sums_.store_raw(args_.results, job, tile, own);
      const typename Sums<Config>::Place place(args_.activation.pairs_rows(), own);
      auto& ring = memory_.control().run_ring;
#pragma unroll
      for (int run = 0; run < Sums<Config>::kRuns; ++run) {
        if (run > 0 && run * kRunTokens >= tokens) break;
        const Cursor at = runs_.take(first_run + run);
        ring.wait_free(at);
        sums_.stage(run, place, memory_.staged()[at.slot]);
        ring.full[at.slot].arrive();
      }
    }
  }

  __device__ __forceinline__ void multiply(int tokens, bool variant) {
    if constexpr (Config::kBlockScaled) {
      sums_ = {};
      if (warpgroup_ * Config::kUnit < tokens) return multiply_promoted();
      for_each_stage([&](bool) { release_stage(stage_.slot); });
    } else {
      with_widening<Config::kCode, Config::kDtype>(variant, [&](auto known) MOECHECK_INLINED {
        constexpr bool kVariant = decltype(known)::value;
        if constexpr (Config::kPath == Path::FewTokens && is_widened(Config::kCode)) {
          sums_ = {};
          tokens <= 8 ? multiply_few_widened<1, kVariant>() : multiply_few_widened<2, kVariant>();
        } else {
          multiply_units<Config::kTokens, kVariant>(tokens);
        }
      });
    }
  }

  // The instruction's width is a constant, so there is one loop for each number of units. Its first
  // instructions replace the sums, and those of absent tokens keep what they had, so nothing clears them.
  template <int kTokens, bool kVariant>
  __device__ __forceinline__ void multiply_units(int tokens) {
    // Loops take long to compile, so the rarer ones are further apart.
    constexpr bool kCommon = !kVariant && (Config::kDtype == Dtype::Bf16 || !is_widened(Config::kCode));
    constexpr int kRareGap = kVariant && Config::kCode == WeightCode::Mxfp4 ? 64 : 32;
    constexpr int kNarrower = kTokens - (kCommon ? Config::kUnit : kRareGap);
    if constexpr (kNarrower >= (kCommon ? 32 : 64)) {
      if (tokens <= kNarrower) return multiply_units<kNarrower, kVariant>(tokens);
    }
    if constexpr (is_widened(Config::kCode)) {
      multiply_many_widened<kTokens, kVariant>();
    } else {
      multiply_direct<kTokens>();
    }
#pragma unroll
    for (int own = 0; own < kOwnTiles; ++own) pin<kTokens / 2>(sums_.of_tile(own));
  }

  // Calls visit(adds), which is false for the first.
  template <class Visit>
  __device__ __forceinline__ void for_each_stage(Visit visit) {
    int piece = 0;
#pragma unroll 1
    do {
      memory_.ring().wait_full(stage_);
      visit(piece > 0);
      stage_.advance(memory_.stages());
    } while (++piece < args_.weights.pieces);
  }

  __device__ __forceinline__ void release_stage(int slot) {
    Barrier& free = memory_.ring().free[slot];
    if constexpr (kThreadsReadStages) {
      free.arrive();
    } else {
      free.arrive_as_warp();
    }
    if constexpr (can_pair(Config::kPath, Config::kCode)) free.arrive_in_other_block(args_.schedule.paired);
  }

  __device__ __forceinline__ const uint8_t* piece(int own) const {
    const int tile = Config::kTokensOnM ? own : warpgroup_ * kOwnTiles + own;
    return memory_.weights(stage_.slot) + tile * Config::piece_bytes(args_.weights);
  }

  // Both operands are in shared memory. Unless it `adds`, the sums start from zero.
  template <int kWidth>
  __device__ __forceinline__ static void issue_step(const uint8_t* m, const uint8_t* n, Sum* sums,
                                                    bool adds) {
    const MatrixDescriptor a(m);
    const MatrixDescriptor b(n);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kStepInstructions; ++i) wgmma<kInput, kWidth>(sums, a[i], b[i], adds || i > 0);
    wgmma_commit();
  }

  // One unbroken chain. While a warpgroup waits for its instructions, the unit runs those of another.
  template <int kTokens>
  __device__ __forceinline__ void multiply_direct() {
    for_each_stage([&](bool adds) {
#pragma unroll
      for (int own = 0; own < kOwnTiles; ++own)
        issue_step<kTokens>(piece(own), memory_.tokens(stage_.slot), sums_.of_tile(own), adds);
      wgmma_wait<0>();
      release_stage(stage_.slot);
    });
  }

  template <bool kVariant>
  __device__ __forceinline__ auto load_codes(int step, int own) const {
    return StepCodes<Config::kCode, Config::kDtype, kVariant>(
        args_.weights, piece(own) + step * step_code_bytes(Config::kCode),
        piece(own) + piece_code_bytes(Config::kCode), step, threadIdx.x % kWarpgroupSize);
  }

  // Weights are widened into one set of registers while the unit reads the other. ptxas keeps those apart
  // only in straight code, so a turn of the loop is unrolled by a template, and ends with nothing in flight.
  // It takes a whole stage for the commonest weights, and a step for the rest, which halves the time to
  // compile them.
  template <int kTokens, bool kVariant>
  __device__ __forceinline__ void multiply_many_widened() {
    constexpr int kStageSteps = piece_steps(Config::kCode);
    constexpr bool kWholeStage = Config::kUnit == 16 && Config::kDtype == Dtype::Bf16 && !kVariant;
    constexpr int kTileSteps = (kWholeStage ? kStageSteps : 1) * kOwnTiles;
    constexpr int kSetInstructions = 2;
    constexpr int kStepSets = kStepInstructions / kSetInstructions;
    memory_.ring().wait_full(stage_);
    auto next = load_codes<kVariant>(0, 0);
    const uint32_t steps = args_.weights.pieces * kStageSteps;
    uint32_t done = 0;
#pragma unroll 1
    do {
      const int step = kWholeStage ? 0 : done % kStageSteps;
      auto codes = next;
      const auto issue_set = [&](auto index) MOECHECK_INLINED {
        constexpr int kSet = decltype(index)::value;
        const int i = kSet / kStepSets;
        constexpr int kFirst = kSet % kStepSets * kSetInstructions;
        if (kFirst == 0) {
          codes = next;
          if (i + 1 < kTileSteps)
            next = load_codes<kVariant>(step + (i + 1) / kOwnTiles, (i + 1) % kOwnTiles);
        }
        const MatrixDescriptor tokens(memory_.tokens(stage_.slot, step + i / kOwnTiles));
        if (kSet > 0) wgmma_wait<1>();
        uint32_t fragments[kSetInstructions][4];
        codes.template widen<kFirst>(fragments);
        pin<4>(fragments[0]);
        pin<4>(fragments[1]);
        wgmma_fence();
        Sum* sums = sums_.of_tile(i % kOwnTiles);
        wgmma<kInput, kTokens>(sums, fragments[0], tokens[kFirst], done > 0 || i >= kOwnTiles || kFirst > 0);
        wgmma<kInput, kTokens>(sums, fragments[1], tokens[kFirst + 1]);
        wgmma_commit();
      };
      unrolled(std::make_integer_sequence<int, kTileSteps * kStepSets>(), issue_set);
      const int busy_slot = stage_.slot;
      const bool ends_stage = kWholeStage || step + 1 == kStageSteps;
      if (ends_stage) stage_.advance(memory_.stages());
      done += kTileSteps / kOwnTiles;
      if (done < steps) {
        memory_.ring().wait_full(stage_);
        next = load_codes<kVariant>(ends_stage ? 0 : step + 1, 0);
      }
      wgmma_wait<0>();
      if (ends_stage) release_stage(busy_slot);
    } while (done < steps);
  }

  // Here a tile takes as long as one warp's chain of instructions. mma.sync gives the bits of wgmma, and
  // needs no warp to wait for another. The next stage's codes are fetched ahead without a branch, so the last
  // fetches its own again.
  template <int kOctets, bool kVariant>
  __device__ __forceinline__ void multiply_few_widened() {
    constexpr int kSets = piece_steps(Config::kCode) * kStepInstructions / 2;
    const uint32_t lane = threadIdx.x % kWarpSize;
    memory_.ring().wait_full(stage_);
    std::decay_t<decltype(load_codes<kVariant>(0, 0))> codes[] = {load_codes<kVariant>(0, 0),
                                                                  load_codes<kVariant>(1, 0)};
#pragma unroll 1
    for (int left = args_.weights.pieces; left > 0; --left) {
      const int slot = stage_.slot;
      uint32_t tokens[kSets][kOctets][4];
      const auto load_tokens = [&](int set) {
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          load_matrices(shared_address(memory_.tokens(slot, set / 2)) + (octet * 8 + lane % 8) * kStepBytes +
                            swizzled(lane, set % 2 * 4 + lane / 8),
                        tokens[set][octet]);
        }
      };
      load_tokens(0);
      Cursor ahead = stage_;
      ahead.advance(memory_.stages());
      stage_ = left > 1 ? ahead : stage_;
      memory_.ring().wait_full(stage_);
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        if (set + 1 < kSets) load_tokens(set + 1);
        uint32_t fragments[2][4];
        if (set % 2 == 0) {
          codes[set / 2].template widen<0>(fragments);
        } else {
          codes[set / 2].template widen<2>(fragments);
          codes[set / 2] = load_codes<kVariant>(set / 2, 0);
        }
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i)
          mma<kInput>(sums_.of_tile(0) + i % kOctets * 4, fragments[i / kOctets],
                      tokens[set][i % kOctets] + i / kOctets * 2);
      }
      release_stage(slot);
      stage_ = ahead;
    }
  }

  // The FP8 unit keeps only 14 bits, so each step is a chain of its own, scaled and added in fp32. Many
  // tokens are the M operand, so that a thread needs two of their scales, not 32.
  __device__ __forceinline__ void multiply_promoted() {
    constexpr int kChainTiles = Config::kTokensOnM ? 2 : 1;
    constexpr int kTileSums = Sums<Config>::kCount / kOwnTiles;
    constexpr int kProducts = Config::kTokensOnM ? 4 : kTileSums;  // that differ, of one tile
    const uint32_t own = thread();
    float partial[kChainTiles * kTileSums] = {};
    for_each_stage([&](bool) {
      const StageScales<Config>& scales = memory_.scales(stage_.slot);
      const uint8_t* tokens = memory_.tokens(stage_.slot) + warpgroup_ * Config::kUnit * kStepBytes;
      float of_token[2 * Sums<Config>::kTokenOctets];
#pragma unroll
      for (int i = 0; i < 2 * Sums<Config>::kTokenOctets; ++i)
        of_token[i] = args_.tokens.block_scales != nullptr
                          ? scales.of_token[Sums<Config>::token(own, i / 2, i % 2)]
                          : 1;
#pragma unroll
      for (int first = 0; first < kOwnTiles; first += kChainTiles) {
        pin<kChainTiles * kTileSums>(partial);
        if constexpr (Config::kTokensOnM) {
          issue_step<kChainTiles * kTileRows>(tokens, piece(first), partial, false);
        } else {
          issue_step<Config::kTokens>(piece(first), tokens, partial, false);
        }
        // Tiles share their scales two by two, since a block of rows is a multiple of 64 gates.
        float products[kProducts];
#pragma unroll
        for (int i = 0; i < kProducts; ++i)
          products[i] =
              of_token[Config::kTokensOnM ? i % 2 * 2 : i / 4 * 2 + i % 2] * scales.of_tile[first][i / 2 % 2];
        pin<kProducts>(products);
        wgmma_wait<0>();
        pin<kChainTiles * kTileSums>(partial);
        if (first + kChainTiles == kOwnTiles) release_stage(stage_.slot);
        float* sums = sums_.of_tile(first);
#pragma unroll
        for (int i = 0; i < kChainTiles * kTileSums; ++i)
          sums[i] = fmaf(partial[i], products[Config::kTokensOnM ? i / 2 % 4 : i], sums[i]);
      }
    });
  }

  const GroupedGemm& args_;
  const BlockMemory<Config> memory_;
  const int warpgroup_;
  Sums<Config>& sums_;
  Cursor stage_;
  RunCursors runs_;
};

}  // namespace cuda_backend
