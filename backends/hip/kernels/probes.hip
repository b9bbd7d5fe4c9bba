#include "kernels/instructions.h"
#include "kernels/probes.h"

namespace hip_backend {

template <int kCount>
DEVICE Words<kCount> noise(uint32_t seed, uint32_t mask) {
  Words<kCount> words;
#pragma unroll
  for (uint32_t& word : words.word) {
    seed = (seed ^ seed >> 15) * 0x2C1B3C6D + 0x9E3779B9;
    word = (seed ^ seed >> 16) & mask;
  }
  return words;
}

// A use of a result that the compiler cannot remove, and that almost never writes.
DEVICE void keep(uint32_t result, Words<4>* scratch) {
  if (result == 0x9E3779B9) scratch->word[0] = result;
}

DEVICE void run_item(const FillNoise& kernel, int64_t item) {
  kernel.memory[item] = noise<4>(static_cast<uint32_t>(item), ~0U);
}

inline constexpr int kReadsInFlight = 8;

DEVICE void run_job(const ReadMemory& kernel, int64_t job) {
  uint32_t mixed = 0;
#pragma unroll
  for (int i = 0; i < kReadsInFlight; ++i) {
    const int64_t index = (job * kReadsInFlight + i) * ReadMemory::kThreads + thread_index();
    const Words<4> words = kernel.memory[smaller(index, kernel.count - 1)];
    mixed ^= words.word[0] ^ words.word[1] ^ words.word[2] ^ words.word[3];
  }
  keep(mixed, kernel.memory);
}

template <class Mfma>
struct InstructionLoop {
  static constexpr int kWaves = 4;
  static constexpr int kThreads = kWaves * kWaveLanes;
  static constexpr int kChains = 8;
  int rounds;
  Words<4>* scratch;
};

template <class Mfma>
DEVICE void run_job(const InstructionLoop<Mfma>& kernel, int64_t job) {
  if constexpr (is_compiled_for(Mfma::kTarget)) {
    using Loop = InstructionLoop<Mfma>;
    constexpr int kRegisters = sizeof(typename Mfma::A::Registers) / sizeof(uint32_t);
    // No exponent is the top one, and no byte is 0x80, so every operand is finite in every format.
    constexpr uint32_t kFinite = 0x3FBF3FBF;
    const auto seed = static_cast<uint32_t>(job * Loop::kThreads + thread_index());
    typename Mfma::Operands operands{noise<kRegisters>(seed, kFinite), noise<kRegisters>(~seed, kFinite),
                                     kE8m0One, kE8m0One};
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      operands.a.word[i] |= 0x00010001;
      operands.b.word[i] |= 0x00010001;
    }
    typename Mfma::Sums chains[Loop::kChains] = {};
    // Chains that started alike would be merged into one.
#pragma unroll
    for (int i = 0; i < Loop::kChains; ++i) chains[i].value[0] = i;
    WaveExchange& exchange = shared_memory<WaveExchange>()[thread_index() / kWaveLanes];
#pragma unroll 1
    for (int round = 0; round < kernel.rounds; ++round) {
#pragma unroll
      for (auto& chain : chains) chain = multiply<Mfma>(operands, chain, kSide, exchange);
    }
    uint32_t mixed = 0;
#pragma unroll
    for (const auto& chain : chains) mixed += as<uint32_t>(chain.value[0]);
    keep(mixed, kernel.scratch);
  }
}

// 0 if it is another instruction.
template <Target kTarget, Element kElement>
double repeat_if_it_fits(const RepeatInstruction& kernel, hipStream_t stream) {
  if (kernel.target != kTarget || kernel.element != kElement) return 0;
  using Mfma = Instruction<kTarget, kElement>;
  using Loop = InstructionLoop<Mfma>;
  launch_jobs(Loop{kernel.rounds, kernel.scratch}, kernel.blocks, Loop::kWaves * sizeof(WaveExchange),
              stream);
  return 2.0 * kSide * kSide * Mfma::kDepth * Loop::kChains * Loop::kWaves * kernel.rounds * kernel.blocks;
}

template <Target kTarget, Element... kElements>
double repeat_one_of(const RepeatInstruction& kernel, hipStream_t stream) {
  return (repeat_if_it_fits<kTarget, kElements>(kernel, stream) + ...);
}

void launch(const FillNoise& kernel, hipStream_t stream) { launch_items(kernel, kernel.count, stream); }

void launch(const ReadMemory& kernel, hipStream_t stream) {
  launch_jobs(kernel, ceil_div(kernel.count, kReadsInFlight * ReadMemory::kThreads), 0, stream);
}

double launch(const RepeatInstruction& kernel, hipStream_t stream) {
  using enum Element;
  return repeat_one_of<Target::Gfx942, Bf16, Fp16, Int8, E4m3Fnuz>(kernel, stream) +
         repeat_one_of<Target::Gfx950, Bf16, Fp16, Int8, E4m3, E2m1>(kernel, stream);
}

}  // namespace hip_backend
