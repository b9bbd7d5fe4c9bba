// How a block of the wgmma kernel divides its shared memory.
#pragma once

#include "kernels/gemm_sums.cuh"
#include "kernels/hopper.cuh"

namespace cuda_backend {

inline constexpr int kJobSlots = 2;
inline constexpr int kRunSlots = 4;  // a fifth run waits for the first slot

// A *stage* holds one piece of each of the block's tiles, and those steps of its tokens. Their number is
// chosen at the launch: small batches leave room for more.
struct MemoryPlan {
  int stages;
  int step_bytes;    // of the tokens
  int weight_bytes;  // of a stage
  int scales_offset;
  int tokens_offset;
  int weights_offset;
  int bytes;
};

template <class Config>
struct alignas(16) StageScales {
  float of_tile[Config::kTiles][4];
  float of_token[Config::kTokens];
};

// The start of the memory. The staged runs follow it.
template <class Config>
struct alignas(16) Control {
  static constexpr int kMaxStages = Config::kPath == Path::ManyTokens ? 8 : 24;

  Job<Config> jobs[kJobSlots];
  Ring<kMaxStages> stage_ring;
  Ring<kJobSlots> job_ring;
  Ring<kRunSlots> run_ring;
  Barrier job_wanted;
  PairMailbox job_indices;
};

template <class Config>
class BlockMemory {
 public:
  __device__ __forceinline__ BlockMemory(uint8_t* memory, const MemoryPlan& plan)
      : memory_(memory), plan_(plan) {}

  __device__ __forceinline__ Control<Config>& control() const {
    return *reinterpret_cast<Control<Config>*>(memory_);
  }
  __device__ __forceinline__ auto& ring() const { return control().stage_ring; }
  __device__ __forceinline__ int stages() const { return plan_.stages; }
  __device__ __forceinline__ StagedRun<Config>* staged() const {
    return reinterpret_cast<StagedRun<Config>*>(&control() + 1);
  }

  __device__ __forceinline__ StageScales<Config>& scales(int stage) const {
    return reinterpret_cast<StageScales<Config>*>(memory_ + plan_.scales_offset)[stage];
  }
  __device__ __forceinline__ uint8_t* tokens(int stage, int step = 0) const {
    return memory_ + plan_.tokens_offset + (stage * piece_steps(Config::kCode) + step) * plan_.step_bytes;
  }
  __device__ __forceinline__ uint8_t* weights(int stage) const {
    return memory_ + plan_.weights_offset + stage * plan_.weight_bytes;
  }

  // Calls work(job, done) until there are no more jobs. It must arrive on `done` when it has read all that it
  // needs of the job. Only whole warps may set kUniform.
  template <bool kUniform, class Work>
  __device__ __forceinline__ void for_each_job(Work work) const {
    for (Cursor at;; at.advance(kJobSlots)) {
      control().job_ring.wait_full(at);
      const int tokens = control().jobs[at.slot].tokens;
      if ((kUniform ? uniform(tokens) : tokens) == 0) return;
      work(control().jobs[at.slot], control().job_ring.free[at.slot]);
    }
  }

 private:
  uint8_t* memory_;
  const MemoryPlan& plan_;
};

// Each slot of the runs is used or not by itself, so each has a parity of its own.
class RunCursors {
 public:
  // The next use of the run's slot.
  __device__ __forceinline__ Cursor take(int run) {
    const int slot = run % kRunSlots;
    parities_ ^= 1 << slot;
    return {slot, ~parities_ >> slot & 1};
  }

 private:
  uint32_t parities_ = 0;
};

// Takes up to `budget` bytes, and no more than `useful_stages`.
template <class Config>
MemoryPlan plan_memory(const GroupedGemm& args, int budget, int useful_stages) {
  constexpr int kSwizzleBytes = 1024;
  const int tokens = args.schedule.block_tokens;
  const int runs = std::min(ceil_div(tokens, StagedRun<Config>::kTokens), kRunSlots);
  MemoryPlan plan{};
  plan.stages = std::clamp(useful_stages, 2, Control<Config>::kMaxStages);
  plan.step_bytes = tokens * kStepBytes;
  plan.weight_bytes = Config::kTiles * args.weights.piece_bytes();
  plan.scales_offset = sizeof(Control<Config>) + runs * sizeof(StagedRun<Config>);
  for (;; --plan.stages) {
    const int scale_bytes = Config::kBlockScaled ? plan.stages * sizeof(StageScales<Config>) : 0;
    plan.tokens_offset = round_up(plan.scales_offset + scale_bytes, kSwizzleBytes);
    plan.weights_offset = plan.tokens_offset + plan.stages * piece_steps(Config::kCode) * plan.step_bytes;
    plan.bytes = plan.weights_offset + plan.stages * plan.weight_bytes;
    if (plan.bytes <= budget) return plan;
  }
}

}  // namespace cuda_backend
