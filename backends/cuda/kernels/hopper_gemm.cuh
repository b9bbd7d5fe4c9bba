// The grouped GEMM on wgmma, for few and for many tokens. Blocks are persistent. Their first warpgroup loads,
// and the last ones multiply. With many tokens, one between them writes the results meanwhile.
#pragma once

#include <climits>

#include "kernels/hopper_loaders.cuh"
#include "kernels/hopper_multipliers.cuh"

namespace cuda_backend {

template <class Config>
struct HopperBlock {
  static constexpr bool kMany = Config::kPath == Path::ManyTokens;
  static constexpr int kWriterThreads = kMany ? kWarpgroupSize : 0;
  static constexpr int kThreads = kWarpgroupSize + kWriterThreads + Config::kMultiplierThreads;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kMostResident = kMany ? 1 : 4;
  // With many tokens, for each thread.
  static constexpr int kMultiplierRegisters = Config::kBlockScaled ? 216 : 208;
  static constexpr int kOtherRegisters = 256 - kMultiplierRegisters;
};

// A warp initializes barriers one at a time, whichever lanes ask, so one lane of each warp takes a share.
template <class Config>
__device__ __forceinline__ void initialize_barriers(const BlockMemory<Config>& memory, bool paired,
                                                    int warp) {
  using Block = HopperBlock<Config>;
  Control<Config>& control = memory.control();
  constexpr int kMultiplierWarps = Config::kMultiplierThreads / kWarpSize;
  const int readers =
      (Multipliers<Config>::kThreadsReadStages ? Config::kMultiplierThreads : kMultiplierWarps) +
      (paired ? kMultiplierWarps : 0);
#pragma unroll 1
  for (int slot = Block::kWarps - 1 - warp; slot < memory.stages(); slot += Block::kWarps)
    control.stage_ring.initialize(slot, 1 + kGatherThreads, readers);
  if (warp < kJobSlots)
    control.job_ring.initialize(warp, kWarpSize, 1 + kGatherThreads + Block::kThreads - kWarpgroupSize);
  if (warp == kJobSlots) {
    control.job_wanted.initialize(1);
    if (paired) control.job_indices.initialize();
  }
  if (Block::kMany && warp / kRunSlots == 1) {
    control.run_ring.initialize(warp % kRunSlots,
                                Config::kTokensOnM ? 2 * kWarpSize : Config::kMultiplierThreads,
                                Block::kWriterThreads);
  }
  fence_async_proxy();
}

// The block would otherwise wait for these when it first reads them.
template <class Config>
__device__ __forceinline__ void prefetch_inputs(const GroupedGemm& args) {
  if (Config::kPath == Path::FewTokens && args.schedule.bands == nullptr) {
    const Routes& routes = args.schedule.routes;
    if (routes.ids != nullptr) prefetch(routes.ids);
    if (routes.weights != nullptr) prefetch(routes.weights);
  }
  if (args.activation.gate_table != nullptr && !args.activation.is_bf16_silu) {
    constexpr int kPiece = 4096;
    const int first = blockIdx.x * kPiece;
    if (first < Activation::kTableEntries) prefetch_bulk(args.activation.gate_table + first, 2 * kPiece);
  }
}

// The start of the weights of the job that this block gets if each expert has one batch.
template <class Config>
__device__ __forceinline__ void prefetch_likely_weights(const GroupedGemm& args, const JobGrid& grid) {
  constexpr int kCopyBytes = 4096;
  const PackedWeights& weights = args.weights;
  const int expert = blockIdx.x / grid.jobs_per_batch;
  const int tile = blockIdx.x % grid.jobs_per_batch * grid.job_tiles;
  if (expert >= args.schedule.routes.local_experts) return;
  // Tiles whose pieces alternate share out the start of their common run.
  const int64_t piece_bytes = Config::piece_bytes(weights);
  const int bytes =
      min(int64_t{args.likely_bytes / gridDim.x}, Config::kTiles * weights.pieces * piece_bytes) /
      kCopyBytes * kCopyBytes;
  const uint8_t* from = weights.codes + weights.piece(expert, tile - tile % kTileMultiple, 0) * piece_bytes +
                        tile % kTileMultiple * bytes;
#pragma unroll 1
  for (int done = 0; done < bytes; done += kCopyBytes) prefetch_bulk(from + done, kCopyBytes);
}

template <class Config>
__device__ __forceinline__ void write_staged_runs(const GroupedGemm& args,
                                                  const BlockMemory<Config>& memory) {
  constexpr int kRunTokens = StagedRun<Config>::kTokens;
  auto& ring = memory.control().run_ring;
  RunCursors runs;
  memory.template for_each_job<true>([&](const Job<Config>& job, Barrier& done) {
    const int tokens = args.results.raw == nullptr ? uniform(job.tokens) : 0;
    for (int tile = uniform(job.first_tile); tile < uniform(job.end_tile); tile += Config::kTiles) {
#pragma unroll 1
      for (int run = 0; run * kRunTokens < tokens; ++run) {
        const Cursor at = runs.take(run);
        ring.wait_full(at);
        RowWriter<Config>(args, job, tile)
            .write(memory.staged()[at.slot], run * kRunTokens, tokens - run * kRunTokens);
        ring.free[at.slot].arrive();
      }
    }
    done.arrive();
  });
}

template <class Config>
__global__ void __launch_bounds__(HopperBlock<Config>::kThreads, HopperBlock<Config>::kMostResident)
    hopper_gemm(const __grid_constant__ GroupedGemm args, const __grid_constant__ JobGrid grid,
                const __grid_constant__ MemoryPlan plan) {
  using Block = HopperBlock<Config>;
  extern __shared__ __align__(1024) uint8_t shared[];
  // Otherwise the compiler computes every descriptor in each lane.
  const BlockMemory<Config> memory(
      static_cast<uint8_t*>(__cvta_shared_to_generic(uniform(shared_address(shared)))), plan);
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (elect_one()) {
    if (warp == 3) prefetch_inputs<Config>(args);
    initialize_barriers(memory, is_paired<Config>(args), warp);
  }
  __syncthreads();
  if (is_paired<Config>(args)) synchronize_cluster();
  // With the schedule ready, weights stream in while the previous kernel still runs.
  if (!args.schedule_ready) {
    if (warp == 1 && args.likely_bytes > 0 && elect_one()) prefetch_likely_weights<Config>(args, grid);
    wait_for_previous_kernel();
  }
  if (args.taken_jobs != nullptr) let_next_kernel_start();  // else see find_jobs()

  constexpr int kFirstMultiplier = Block::kWarps - Config::kMultiplierThreads / kWarpSize;
  if (warp < kFirstMultiplier) {
    if constexpr (Block::kMany) {
      give_up_registers<Block::kOtherRegisters>();
      if (warp >= 4) return write_staged_runs(args, memory);
    }
    Loaders<Config>(args, memory).run(warp, grid);
  } else {
    if constexpr (Block::kMany) take_registers<Block::kMultiplierRegisters>();
    Sums<Config> sums;
    Multipliers<Config>(args, memory, Block::kMany ? (warp - kFirstMultiplier) / 4 : 0, sums).run();
    // The other block may still be releasing stages here.
    if (is_paired<Config>(args)) synchronize_cluster();
  }
}

template <class Config>
void launch_config(const GroupedGemm& args, const Stream& stream) {
  using Block = HopperBlock<Config>;
  const int64_t passes = int64_t{args.schedule.max_batches} * ceil_div(args.tiles, Config::kTiles);
  // A short launch leaves half of each multiprocessor to the next GEMM's first weights.
  const bool is_short = !Block::kMany && passes <= 4 * stream.multiprocessors;
  // Widening gains from many warps, and so do few short jobs. Else longer rings stream better.
  const bool spreads = !is_short && (is_widened(Config::kCode) || args.schedule.bands == nullptr);
  const int most_resident = std::min(spreads ? 4 : 2, Block::kMostResident);
  const int resident = passes <= stream.multiprocessors ? 1 : most_resident;
  const int budget = Block::kMany ? 227 * 1024 : (is_short ? 108 : 216) * 1024 / resident;
  // A job is long enough to hide the look-up of the next, unless that leaves blocks without any.
  constexpr int kLeastJobBytes = (Block::kMany ? 128 : 64) * 1024;
  const int job_blocks = args.schedule.paired ? 2 : 1;
  const int takers = stream.multiprocessors * resident / job_blocks;
  const int pieces = args.weights.pieces;
  const int64_t pass_bytes = int64_t{Config::kTiles} * pieces * args.weights.piece_bytes();
  const int job_passes =
      std::clamp<int64_t>(kLeastJobBytes / pass_bytes, 1, ceil_div<int64_t>(passes, takers));
  const JobGrid jobs{job_passes * Config::kTiles, ceil_div(args.tiles, job_passes * Config::kTiles)};
  const int64_t all_jobs = int64_t{jobs.jobs_per_batch} * args.schedule.max_batches;
  const MemoryPlan plan =
      plan_memory<Config>(args, budget, all_jobs <= takers ? job_passes * pieces : INT_MAX);
  const Grid grid{std::min<int64_t>(all_jobs, takers) * job_blocks, Block::kThreads,
                  static_cast<size_t>(plan.bytes), true, job_blocks};
  launch_kernel(hopper_gemm<Config>, grid, stream, args, jobs, plan);
}

template <WeightCode... kCodes>
void launch_hopper(const GroupedGemm& args, const Stream& stream) {
  const auto launch = [&](auto config) { launch_config<decltype(config)>(args, stream); };
  if (args.path == Path::FewTokens) {
    visit_config<Path::FewTokens, kCodes...>(args.weights, launch);
  } else {
    visit_config<Path::ManyTokens, kCodes...>(args.weights, launch);
  }
}

}  // namespace cuda_backend
