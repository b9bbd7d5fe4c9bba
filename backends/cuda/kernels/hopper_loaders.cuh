// The first warpgroup of the wgmma kernel: one warp looks jobs up, one streams weights, and two gather
// tokens.
#pragma once

#include "kernels/hopper_memory.cuh"

namespace cuda_backend {

inline constexpr int kGatherThreads = 2 * kWarpSize;

template <class Config>
class Loaders {
 public:
  __device__ __forceinline__ Loaders(const GroupedGemm& args, const BlockMemory<Config>& memory)
      : args_(args), memory_(memory) {}

  __device__ __forceinline__ void run(int warp, const JobGrid& grid) {
    if (warp == 0) return find_jobs(grid);
    if (warp == 1) {
      if (elect_one())
        memory_.template for_each_job<false>(
            [&](const Job<Config>& job, Barrier& done) { load_weights(job, done); });
      return;
    }
    if (args_.awaited_tiles == 0) wait_for_previous_kernel();
    memory_.template for_each_job<true>(
        [&](const Job<Config>& job, Barrier& done) { gather_tokens(job, done); });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  __device__ __forceinline__ bool paired() const { return is_paired<Config>(args_); }

  // A job is taken as late as can be, so that the blocks end close together.
  __device__ __forceinline__ void find_jobs(const JobGrid& grid) const {
    Control<Config>& control = memory_.control();
    if (Config::kRowScaled && args_.tokens.row_scales != nullptr) wait_for_previous_kernel();
    Cursor at;
    int index = blockIdx.x >> int{paired()};
    for (int round = 0;; ++round) {
      const JobFinder<Config> finder(args_, grid, index);
      control.job_ring.wait_free(at);
      finder.write(control.jobs[at.slot]);
      control.job_ring.full[at.slot].arrive();
      at.advance(kJobSlots);
      static_assert(kJobSlots == 2);
      if (round > 0 && args_.reports_progress) report_when_done(at);
      if (!finder.found()) break;
      control.job_wanted.wait(round % 2);
      // Where jobs are dealt in turn, only now: the next GEMM's first weights would delay these.
      let_next_kernel_start();
      index = next_index(index, round);
    }
    let_next_kernel_start();
    wait_for_previous_kernel();
  }

  // Those who store the job's results release it after that, so their stores are ordered before the report.
  __device__ __forceinline__ void report_when_done(Cursor at) const {
    Control<Config>& control = memory_.control();
    control.job_ring.wait_free(at);
    const Job<Config>& job = control.jobs[at.slot];
    if (threadIdx.x == 0) add_and_release(args_.schedule.progress + job.band, job.end_tile - job.first_tile);
    __syncwarp();
  }

  __device__ __forceinline__ int next_index(int index, int round) const {
    const int takers = gridDim.x >> int{paired()};
    if (args_.taken_jobs == nullptr) return index + takers;
    if (threadIdx.x == 0) {
      PairMailbox& mailbox = memory_.control().job_indices;
      if (paired() && blockIdx.x % 2 == 1) {
        index = mailbox.receive(round);
      } else {
        index = takers + atomicAdd(args_.taken_jobs, 1);
        if (paired()) mailbox.send(round, index);
      }
    }
    return uniform(index);
  }

  __device__ __forceinline__ void load_weights(const Job<Config>& job, Barrier& done) {
    constexpr int kScaleBytes = Config::kBlockScaled ? sizeof(StageScales<Config>::of_tile) : 0;
    const PackedWeights& weights = args_.weights;
    const int piece_bytes = Config::piece_bytes(weights);
    const int bytes = Config::kTiles * piece_bytes;
    const int pieces = weights.pieces;
    const uint64_t policy = cache_policy(job.sole_reader);
    // The next job is looked up while the ring's last filling is asked for.
    int until_wanted =
        max(1, ceil_div(job.end_tile - job.first_tile, Config::kTiles) * pieces - memory_.stages());
    for (int tile = job.first_tile; tile < job.end_tile; tile += Config::kTiles) {
      int64_t piece = weights.piece(job.expert, tile, 0);
#pragma unroll 1
      for (int left = pieces; left > 0; --left, piece += kTileMultiple, stage_.advance(memory_.stages())) {
        memory_.ring().wait_free(stage_);
        Barrier& full = memory_.ring().full[stage_.slot];
        full.arrive_and_expect(bytes + kScaleBytes);
        uint8_t* to = memory_.weights(stage_.slot);
        const uint8_t* from = weights.codes + piece * piece_bytes;
        if (paired()) {
          const int own_half = blockIdx.x % 2 * (bytes / 2);
          copy_bulk_to_pair(to + own_half, from + own_half, bytes / 2, full, policy);
        } else {
          copy_bulk(to, from, bytes, full, policy);
        }
        if constexpr (Config::kBlockScaled) {
          copy_bulk(memory_.scales(stage_.slot).of_tile, weights.block_scales + piece * 4, kScaleBytes, full,
                    cache_policy(false));
        }
        if (--until_wanted == 0) memory_.control().job_wanted.arrive();
      }
    }
    done.arrive();
  }

  // Eight threads copy one token's step. With many tokens, the last also fills the rest of its run, so that a
  // run's copies need no conditions and are issued back to back. Rows after the last reach no result.
  __device__ __forceinline__ void gather_tokens(const Job<Config>& job, Barrier& done) {
    constexpr bool kMany = Config::kPath == Path::ManyTokens;
    constexpr int kSteps = piece_steps(Config::kCode);
    constexpr int kPassTokens = kGatherThreads / 8;
    constexpr int kPasses = Config::kTokens / kPassTokens;
    constexpr int kRunPasses = Config::kUnit > 16 ? 4 : 2;
    constexpr int kAddresses = kMany ? 4 : 2;
    constexpr int kScalePasses = ceil_div(Config::kTokens, kGatherThreads);
    const TokenOperand& operand = args_.tokens;
    const uint32_t thread = threadIdx.x % kGatherThreads;
    const uint32_t steps = args_.weights.steps;
    const int tokens = uniform(job.tokens);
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
    if (job.awaited_progress > 0) {
      while (load_and_acquire(args_.schedule.progress + job.band) < job.awaited_progress) __nanosleep(100);
    }

    const uint32_t own_chunk = thread / 8 * kStepBytes + swizzled(thread / 8, thread % 8);
    for (int tiles = uniform(job.end_tile - job.first_tile); tiles > 0; tiles -= Config::kTiles) {
#pragma unroll 1
      for (uint32_t step = 0; step < steps; step += kSteps, stage_.advance(memory_.stages())) {
        // A copy holds its address register for long, so several addresses are made ahead.
        const auto* from = reinterpret_cast<const uint4*>(operand.data + step * kStepBytes);
        const void* addresses[kAddresses];
#pragma unroll
        for (int i = 0; i < kAddresses; ++i) addresses[i] = element_address(from, chunks[i]);
        memory_.ring().wait_free(stage_);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass > 0 && pass % kRunPasses == 0 && pass * kPassTokens >= tokens) break;
          if (!kMany && pass * kPassTokens + thread / 8 >= tokens) break;
          const void*& address = addresses[pass % kAddresses];
          const auto to = [&](int i) {
            return shared_address(memory_.tokens(stage_.slot, i)) + own_chunk +
                   pass * kPassTokens * kStepBytes;
          };
          copy_async_16(to(0), address);
          if (kSteps == 2)
            copy_async_16_or_zeros(to(1), static_cast<const uint8_t*>(address) + kStepBytes,
                                   step + 1 == steps);
          if (pass + kAddresses < kPasses) address = element_address(from, chunks[pass + kAddresses]);
        }
        if (Config::kBlockScaled && operand.block_scales != nullptr) {
#pragma unroll
          for (int pass = 0; pass < kScalePasses; ++pass) {
            const int token = pass * kGatherThreads + thread;
            if (token >= tokens) break;
            copy_async_4(shared_address(memory_.scales(stage_.slot).of_token + token),
                         element_address(operand.block_scales + step * operand.scale_layout.group_pitch,
                                         scales[pass]));
          }
        }
        memory_.ring().full[stage_.slot].arrive_after_copies();
      }
    }
    done.arrive();
  }

  const GroupedGemm& args_;
  const BlockMemory<Config> memory_;
  Cursor stage_;
};

}  // namespace cuda_backend
