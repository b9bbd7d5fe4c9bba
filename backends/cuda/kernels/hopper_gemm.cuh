// The grouped GEMM on wgmma, for few and for many tokens.
//
// Blocks are persistent and take jobs in turn. In the first warpgroup, one warp looks jobs up, one streams
// weights by bulk copies, and two gather tokens. The other warpgroups multiply and write the results. Every
// result is one walk along its row, so neither the path nor the batch changes a bit of it.
#pragma once

#include "kernels/gemm_epilogue.cuh"
#include "kernels/hopper.cuh"
#include "kernels/wgmma.cuh"

namespace cuda_backend {

inline constexpr int kGatherThreads = 2 * kWarpSize;
inline constexpr int kJobSlots = 2;

template <class Config>
struct HopperShared {
  static constexpr bool kMany = Config::kPath == Path::ManyTokens;
  // Two few-token blocks share a multiprocessor, and leave room for the small kernels that overlap them.
  static constexpr int kStageBudget = (kMany ? (Config::kRowScaled ? 200 : 208) : 100) * 1024;
  // Widening is bound by the number of instructions, so its steps share those that pass a stage on.
  static constexpr int kStageSteps = !kMany && is_widened(Config::kCode) ? 2 : 1;
  static constexpr int kStages =
      kStageBudget / kStageSteps / (Config::kTokens * kStepBytes + Config::kTiles * Config::kTileBytes);
  static constexpr int kScaleStages = Config::kBlockScaled ? kStages : 1;

  uint8_t tokens[kStages][kStageSteps][Config::kTokens * kStepBytes];
  uint8_t weights[kStages][kStageSteps][Config::kTiles][Config::kTileBytes];
  Transposed<Config> transposed;
  float4 token_scales[kScaleStages][Config::kBlockScaled ? Config::kTokens / 4 : 1];
  float weight_scales[kScaleStages][Config::kTiles][4];
  Job<Config> jobs[kJobSlots];
  Ring<kStages> stage_ring;
  Ring<kJobSlots> job_ring;
};

template <class Config>
class HopperGemm {
 public:
  using Shared = HopperShared<Config>;
  static constexpr int kThreads = kWarpgroupSize + Config::kMultiplierThreads;

  __device__ __forceinline__ HopperGemm(const GroupedGemm& args, Shared& shared)
      : args_(args), shared_(shared) {}

  __device__ __forceinline__ void run(const JobGrid& grid) {
    start();
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
    if (warp < 4) {
      if constexpr (Shared::kMany) give_up_registers<kLoaderRegisters>();
      if (warp == 0) {
        find_jobs(grid);
      } else if (warp == 1) {
        if (elect_one())
          for_each_job([&](const Job<Config>& job, Barrier& done) { load_weights(job, done); });
      } else {
        wait_for_previous_kernel();
        for_each_job([&](const Job<Config>& job, Barrier& done) { gather_tokens(job, done); });
        asm volatile("cp.async.wait_all;" ::: "memory");
      }
    } else {
      if constexpr (Shared::kMany) take_registers<kMultiplierRegisters>();
      for_each_job([&](const Job<Config>& job, Barrier& done) { multiply_job(job, done, warp / 4 - 1); });
      // The other block may still be releasing stages here.
      if (paired()) synchronize_cluster();
    }
  }

 private:
  using Sum = typename Config::Sum;
  static constexpr int kStageSteps = Shared::kStageSteps;
  static constexpr int kOwnTiles = Config::kWarpgroupTiles;
  static constexpr int kMultiplierWarps = Config::kMultiplierThreads / kWarpSize;
  // Threads that read a stage themselves, not only through the matrix unit, each release it themselves.
  static constexpr bool kThreadsReadStages = Config::kBlockScaled || is_widened(Config::kCode);
  static constexpr int kMultiplierRegisters = Config::kBlockScaled ? 232 : 224;
  static constexpr int kLoaderRegisters = 504 - 2 * kMultiplierRegisters;
  static constexpr MmaInput kInput = Config::kCode == WeightCode::E4m3   ? MmaInput::E4m3
                                     : Config::kCode == WeightCode::Int8 ? MmaInput::Int8
                                     : Config::kDtype == Dtype::Bf16     ? MmaInput::Bf16
                                                                         : MmaInput::Fp16;

  __device__ __forceinline__ bool paired() const {
    return can_pair(Config::kPath, Config::kCode) && args_.schedule.paired;
  }

  // With the schedule ready, weights stream in while the previous kernel still runs.
  __device__ __forceinline__ void start() {
    shared_.stage_ring.initialize(
        threadIdx.x, 1 + kGatherThreads,
        kThreadsReadStages ? Config::kMultiplierThreads : kMultiplierWarps << int{paired()});
    shared_.job_ring.initialize(threadIdx.x, kWarpSize, 1 + kGatherThreads + Config::kMultiplierThreads);
    fence_async_proxy();
    if (threadIdx.x == kWarpgroupSize && args_.activation.gate_table != nullptr) {
      constexpr int kPiece = 4096;
      const int first = blockIdx.x * kPiece;
      if (first < Activation::kTableEntries) prefetch_bulk(args_.activation.gate_table + first, 2 * kPiece);
    }
    __syncthreads();
    if (paired()) synchronize_cluster();
    if (!args_.schedule_ready) wait_for_previous_kernel();
    let_next_kernel_start();
  }

  __device__ __forceinline__ void find_jobs(const JobGrid& grid) {
    if (Config::kRowScaled && args_.tokens.row_scales != nullptr) wait_for_previous_kernel();
    Cursor<kJobSlots> at;
    for (int index = blockIdx.x >> int{paired()};; index += gridDim.x >> int{paired()}, at.advance()) {
      const JobFinder<Config> finder(args_, grid, index);
      shared_.job_ring.wait_free(at);
      finder.write(shared_.jobs[at.slot]);
      shared_.job_ring.full[at.slot].arrive();
      if (!finder.found()) return;
    }
  }

  // `work` arrives on the barrier when it has read all that it needs of the job.
  template <class Work>
  __device__ __forceinline__ void for_each_job(Work work) {
    for (Cursor<kJobSlots> at;; at.advance()) {
      shared_.job_ring.wait_full(at);
      if (shared_.jobs[at.slot].tokens == 0) return;
      work(shared_.jobs[at.slot], shared_.job_ring.free[at.slot]);
    }
  }

  // The last stage of a row may not be full.
  template <class Visit>
  __device__ __forceinline__ static void for_each_stage_step(int steps_left, Visit visit) {
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) {
      if (step == 0 || step < steps_left) visit(step);
    }
  }

  __device__ __forceinline__ void load_weights(const Job<Config>& job, Barrier& done) {
    constexpr int kCodeBytes = Config::kTiles * Config::kTileBytes;
    constexpr int kScaleBytes = Config::kBlockScaled ? Config::kTiles * sizeof(float4) : 0;
    const PackedWeights& weights = args_.weights;
    const uint64_t policy = cache_policy(job.sole_reader);
    for (int tile = job.first_tile; tile < job.end_tile; tile += Config::kTiles) {
      int64_t piece = weights.piece(job.expert, tile, 0);
#pragma unroll 1
      for (int left = weights.steps; left > 0;
           left -= kStageSteps, piece += kStageSteps * kTileMultiple, stage_.advance()) {
        shared_.stage_ring.wait_free(stage_);
        Barrier& full = shared_.stage_ring.full[stage_.slot];
        full.arrive_and_expect((kStageSteps == 1 ? 1 : min(left, kStageSteps)) * kCodeBytes + kScaleBytes);
        for_each_stage_step(left, [&](int step) {
          uint8_t* to = shared_.weights[stage_.slot][step][0];
          const uint8_t* from = weights.codes + (piece + step * kTileMultiple) * Config::kTileBytes;
          if (!paired()) return copy_bulk(to, from, kCodeBytes, full, policy);
          const int own_half = blockIdx.x % 2 * (kCodeBytes / 2);
          copy_bulk_to_pair(to + own_half, from + own_half, kCodeBytes / 2, full, policy);
        });
        if constexpr (Config::kBlockScaled) {
          copy_bulk(shared_.weight_scales[stage_.slot], weights.block_scales + piece * 4, kScaleBytes, full,
                    cache_policy(false));
        }
      }
    }
    done.arrive();
  }

  // Eight threads copy one token's step. With many tokens, the last also fills the rest of its unit, so that
  // a unit's copies need no conditions and are issued back to back. Rows after the last reach no result.
  __device__ __forceinline__ void gather_tokens(const Job<Config>& job, Barrier& done) {
    constexpr int kPassTokens = kGatherThreads / 8;
    constexpr int kPasses = Config::kTokens / kPassTokens;
    constexpr int kUnitPasses = Config::kUnit / kPassTokens;
    constexpr int kScalePasses = ceil_div(Config::kTokens, kGatherThreads);
    const TokenOperand& operand = args_.tokens;
    const uint32_t thread = threadIdx.x % kGatherThreads;
    const uint32_t steps = args_.weights.steps;
    const int tokens = __shfl_sync(kAllLanes, job.tokens, 0);
    const auto row_of = [&](int token) { return operand.row_of(job.routes[min(token, tokens - 1)]); };
    uint32_t chunks[kPasses];
    uint32_t scales[kScalePasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      chunks[pass] = row_of(pass * kPassTokens + thread / 8) * (operand.pitch / 16) + thread % 8;
    }
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass)
      scales[pass] = operand.first_scale(job.expert, row_of(pass * kGatherThreads + thread));

    const uint32_t first_row =
        shared_address(shared_.tokens) + thread / 8 * kStepBytes + swizzled(thread / 8, thread % 8);
    // The scales of the four tokens that a multiplier has in each 16 go side by side.
    const uint32_t first_scale = shared_address(shared_.token_scales) +
                                 4 * ((thread & ~15) | (thread & 6) << 1 | (thread & 8) >> 2 | (thread & 1));
    for (int tile = job.first_tile; tile < job.end_tile; tile += Config::kTiles) {
#pragma unroll 1
      for (uint32_t step = 0; step < steps; step += kStageSteps, stage_.advance()) {
        // A copy holds its address register for long, so a unit's addresses are all made before its copies.
        const auto* from = reinterpret_cast<const uint4*>(operand.data + step * kStepBytes);
        const void* addresses[kUnitPasses];
#pragma unroll
        for (int i = 0; i < kUnitPasses; ++i) addresses[i] = element_address(from, chunks[i]);
        shared_.stage_ring.wait_free(stage_);
        const uint32_t to = first_row + stage_.slot * sizeof(shared_.tokens[0]);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass > 0 && pass % kUnitPasses == 0 && pass * kPassTokens >= tokens) break;
          if (!Shared::kMany && pass * kPassTokens + thread / 8 >= tokens) break;
          const void*& address = addresses[pass % kUnitPasses];
          for_each_stage_step(steps - step, [&](int i) {
            copy_async_16(to + (i * Config::kTokens + pass * kPassTokens) * kStepBytes,
                          static_cast<const uint8_t*>(address) + i * kStepBytes);
          });
          if (pass + kUnitPasses < kPasses) address = element_address(from, chunks[pass + kUnitPasses]);
        }
        if (Config::kBlockScaled && operand.block_scales != nullptr && (Shared::kMany || thread < tokens)) {
#pragma unroll
          for (int pass = 0; pass < kScalePasses; ++pass) {
            copy_async_4(
                first_scale + stage_.slot * sizeof(shared_.token_scales[0]) + pass * kGatherThreads * 4,
                element_address(operand.block_scales + step * operand.scale_layout.group_pitch,
                                scales[pass]));
          }
        }
        shared_.stage_ring.full[stage_.slot].arrive_after_copies();
      }
    }
    done.arrive();
  }

  __device__ __forceinline__ void multiply_job(const Job<Config>& job, Barrier& done, int warpgroup) {
    for (int tile = job.first_tile; tile < job.end_tile; tile += Config::kTiles) {
      const auto epilogue = [&] {
        return Epilogue<Config>(args_, job, shared_.transposed, tile, fresh_thread_index() - kWarpgroupSize);
      };
      epilogue().prefetch_factors();
      Sums<Config> sums{};
      multiply_units(__shfl_sync(kAllLanes, job.tokens, 0), warpgroup * kOwnTiles, sums);
      epilogue().run(sums);
    }
    done.arrive();
  }

  // The instruction's width is a constant, so there is one loop for each number of units.
  template <int kTokens = Config::kTokens>
  __device__ __forceinline__ void multiply_units(int tokens, int first_tile, Sums<Config>& sums) {
    if constexpr (kTokens > Config::kUnit) {
      if (tokens <= kTokens - Config::kUnit)
        return multiply_units<kTokens - Config::kUnit>(tokens, first_tile, sums);
    }
    if constexpr (Config::kBlockScaled) {
      multiply_promoted<kTokens>(first_tile, sums);
    } else {
      with_widening<Config::kCode, Config::kDtype>(args_.weights, [&](auto variant) {
        multiply_chained<kTokens, decltype(variant)::value>(first_tile, sums);
      });
    }
  }

  __device__ __forceinline__ void release_stage(int slot) {
    Barrier& free = shared_.stage_ring.free[slot];
    if constexpr (kThreadsReadStages) {
      free.arrive();
    } else {
      paired() ? free.arrive_as_warp_in_pair() : free.arrive_as_warp();
    }
  }

  // One unbroken chain. A tile's instructions run while those of the next are issued.
  template <int kTokens, bool kVariant>
  __device__ __forceinline__ void multiply_chained(int first_tile, Sums<Config>& sums) {
    const auto pin_sums = [&] {
#pragma unroll
      for (int own = 0; own < kOwnTiles; ++own) pin<kTokens / 2>(sums.of_tile[own]);
    };
    pin_sums();
    // A widened tile holds its registers until it is done; other warpgroups keep the unit busy meanwhile.
    constexpr int kInFlight = is_widened(Config::kCode) ? 0 : 1;
    int previous_slot = -1;
#pragma unroll 1
    for (int left = args_.weights.steps; left > 0; left -= kStageSteps, stage_.advance()) {
      shared_.stage_ring.wait_full(stage_);
      for_each_stage_step(left, [&](int step) {
        const MatrixDescriptor tokens(shared_.tokens[stage_.slot][step]);
#pragma unroll
        for (int own = 0; own < kOwnTiles; ++own) {
          issue_tile<kTokens, kVariant>(shared_.weights[stage_.slot][step][first_tile + own], tokens,
                                        sums.of_tile[own]);
          wgmma_wait<kInFlight>();
          if (kInFlight > 0 && own == 0 && previous_slot >= 0) release_stage(previous_slot);
        }
      });
      if (kInFlight == 0) release_stage(stage_.slot);
      previous_slot = stage_.slot;
    }
    wgmma_wait<0>();
    pin_sums();
    if (kInFlight > 0) release_stage(previous_slot);
  }

  template <int kTokens, bool kVariant = false>
  __device__ __forceinline__ static void issue_tile(const uint8_t* tile, MatrixDescriptor tokens, Sum* sums,
                                                    bool add = true) {
    if constexpr (is_widened(Config::kCode)) {
      uint32_t fragments[kStepInstructions][4];
      widen_step<Config::kCode, Config::kDtype, kVariant>(tile, threadIdx.x % kWarpgroupSize, fragments);
#pragma unroll
      for (auto& fragment : fragments) pin<4>(fragment);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStepInstructions; ++i) wgmma<kInput, kTokens>(sums, fragments[i], tokens[i]);
    } else {
      const MatrixDescriptor weights(tile);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStepInstructions; ++i)
        wgmma<kInput, kTokens>(sums, weights[i], tokens[i], add || i > 0);
    }
    wgmma_commit();
  }

  // The FP8 unit keeps only 14 bits, so each step is a chain of its own, scaled and added in fp32. A warp's
  // rows all lie in one scale block, so it multiplies the scales once, while the first chain runs.
  template <int kTokens>
  __device__ __forceinline__ void multiply_promoted(int first_tile, Sums<Config>& sums) {
    float partial[kTokens / 2] = {};
    float scales[kTokens / 4];
#pragma unroll
    for (float& scale : scales) scale = 1;
#pragma unroll 1
    for (int step = args_.weights.steps; step > 0; --step, stage_.advance()) {
      shared_.stage_ring.wait_full(stage_);
      const MatrixDescriptor tokens(shared_.tokens[stage_.slot]);
#pragma unroll
      for (int own = 0; own < kOwnTiles; ++own) {
        pin<kTokens / 2>(partial);
        issue_tile<kTokens>(shared_.weights[stage_.slot][0][first_tile + own], tokens, partial, false);
        if (own == 0 && args_.tokens.block_scales != nullptr) multiply_scales(first_tile, scales);
        wgmma_wait<0>();
        pin<kTokens / 2>(partial);
        if (own == kOwnTiles - 1) release_stage(stage_.slot);
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) {
          sums.of_tile[own][i] = fmaf(partial[i], scales[i / 4 * 2 + i % 2], sums.of_tile[own][i]);
        }
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void multiply_scales(int tile, float (&products)[kCount]) const {
    const float weight_scale = shared_.weight_scales[stage_.slot][tile][threadIdx.x / kWarpSize % 4];
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      const float4 scales = shared_.token_scales[stage_.slot][first + threadIdx.x % 4];
      products[first] = scales.x * weight_scale;
      products[first + 1] = scales.y * weight_scale;
      products[first + 2] = scales.z * weight_scale;
      products[first + 3] = scales.w * weight_scale;
    }
  }

  const GroupedGemm& args_;
  Shared& shared_;
  Cursor<Shared::kStages> stage_;
};

// Two few-token blocks leave registers for the small kernels.
template <class Config>
__global__ void __maxnreg__(HopperShared<Config>::kMany ? 168 : 72)
    hopper_gemm(const __grid_constant__ GroupedGemm args, const __grid_constant__ JobGrid grid) {
  extern __shared__ __align__(1024) uint8_t memory[];
  HopperGemm<Config>(args, *reinterpret_cast<HopperShared<Config>*>(memory)).run(grid);
}

template <WeightCode... kCodes>
void launch_hopper(const GroupedGemm& args, const Stream& stream) {
  const auto launch_config = [&](auto config) {
    using Config = decltype(config);
    using Shared = HopperShared<Config>;
    static_assert(sizeof(Shared) <= 227 * 1024);
    // A job is long enough to hide the look-up of the next.
    constexpr int kLeastJobBytes = 64 * 1024;
    const int pass_bytes = Config::kTiles * Config::kTileBytes * args.weights.steps;
    const int job_tiles = Config::kTiles * std::max(1, kLeastJobBytes / pass_bytes);
    const JobGrid jobs{job_tiles, ceil_div(args.tiles, job_tiles)};
    const int job_blocks = args.schedule.paired ? 2 : 1;
    const int64_t at_once = std::min(int64_t{jobs.jobs_per_batch} * args.schedule.max_batches,
                                     int64_t{stream.multiprocessors} * (Shared::kMany ? 1 : 2) / job_blocks);
    const Grid grid{at_once * job_blocks, HopperGemm<Config>::kThreads, sizeof(Shared), true,
                    args.schedule.paired};
    launch_kernel(hopper_gemm<Config>, grid, stream, args, jobs);
  };
  if (args.path == Path::FewTokens) {
    visit_config<Path::FewTokens, kCodes...>(args.weights, launch_config);
  } else {
    visit_config<Path::ManyTokens, kCodes...>(args.weights, launch_config);
  }
}

}  // namespace cuda_backend
