// The second half of the epilogue: one warpgroup takes staged sums along their rows, through the activation
// and the quantizer, to the rows of their routes.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/gemm_sums.cuh"
#include "kernels/quantize.cuh"

namespace cuda_backend {

template <class Config>
class RowWriter {
 public:
  // `tile` is the block's first.
  __device__ __forceinline__ RowWriter(const GroupedGemm& args, const Job<Config>& job, int tile)
      : args_(args), job_(job), tile_(tile), thread_(fresh_thread_index() % kWarpgroupSize) {}

  // The run starts at the job's token `first`, and `left` are there from then on.
  __device__ __forceinline__ void write(const StagedRun<Config>& staged, int first, int left) const {
    if (args_.activation.gate_table == nullptr) return copy(staged, first, left);
    const int count = min(left, kTokens);
    const int shift = args_.activation.gated ? 1 : 0;
    const uint32_t vector = thread_ & ((kVectors >> shift) - 1);
    const uint32_t column = (tile_ * kTileRows >> shift) + vector * kVector;
#pragma unroll 1
    for (int done = 0; done < count; done += kPassTokens << shift) {
      const int wanted = done + (thread_ << shift) / kVectors;
      const int token = min(wanted, count - 1);
      const Packed gates = staged.of_token[token][vector];
      const Packed ups = staged.of_token[token][vector | kVectors / 2];
      const uint32_t route = job_.routes[first + token];
      const float* weight = args_.weigh_activated ? job_.weights + first + token : nullptr;
      const bool computes = kComputesSilu && args_.activation.is_bf16_silu && weight == nullptr;
      store(wanted < count && column < args_.results.columns, route, column, gates, ups,
            computes ? activate_bf16_silu(gates, ups)
                     : activate(args_.activation, Config::kDtype, gates, ups, weight));
    }
  }

 private:
  static constexpr int kTokens = StagedRun<Config>::kTokens;
  static constexpr int kVectors = StagedRun<Config>::kVectors;
  static constexpr int kPassTokens = kWarpgroupSize / kVectors;
  static constexpr bool kComputesSilu = Config::kPath != Path::Portable && Config::kDtype == Dtype::Bf16;

  __device__ __forceinline__ void copy(const StagedRun<Config>& staged, int first, int left) const {
    constexpr int kPasses = kTokens / kPassTokens;
    constexpr int kAtOnce = kPasses < 4 ? kPasses : Config::kTokensOnM ? 2 : 4;  // as the registers allow
    const GemmResults& results = args_.results;
    const int column = tile_ * kTileRows + thread_ % kVectors * kVector;
    const int own_left = column < results.columns ? left - static_cast<int>(thread_ / kVectors) : 0;
    auto* to = reinterpret_cast<uint8_t*>(results.values + column);
    const uint32_t pitch = results.columns * sizeof(uint16_t);
#pragma unroll
    for (int done = 0; done < kTokens; done += kAtOnce * kPassTokens) {
      if (done > 0 && done >= left) break;
      Packed values[kAtOnce];
      uint32_t routes[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int token = done + i * kPassTokens + thread_ / kVectors;
        values[i] = staged.of_token[token][thread_ % kVectors];
        routes[i] = job_.routes[first + token];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        store_if(done + i * kPassTokens < own_left, to + uint64_t{routes[i]} * pitch, values[i]);
    }
  }

  // Threads whose vector does not exist still take part in the shuffles.
  __device__ __forceinline__ void store(bool exists, uint32_t route, uint32_t column, const Packed& gates,
                                        const Packed& ups, Packed h) const {
    const GemmResults& results = args_.results;
    const uint64_t row = uint64_t{route} * static_cast<uint32_t>(results.columns);
    if (results.used_columns < results.columns || results.gate_up != nullptr) {
      h = first_values(h, results.used_columns - static_cast<int>(column));
      store_if(exists && results.gate_up != nullptr, results.gate_up + 2 * row + column, gates);
      store_if(exists && results.gate_up != nullptr, results.gate_up + 2 * row + results.columns + column,
               ups);
    }
    store_if(exists && (!Config::kTokensOnM || results.values != nullptr), results.values + row + column, h);
    if constexpr (Config::kTokensOnM) {
      if (results.codes == nullptr) return;
      const Floats values = unpack(Config::kDtype, h);
      const float scale = fp8_group_scale(largest_magnitude<kFp8Group / kVector>(values));
      const uint2 codes = encode_e4m3(times(values, fp8_group_factor(scale)));
      if (exists) *reinterpret_cast<uint2*>(results.codes + row + column) = codes;
      if (exists && column % kFp8Group == 0) results.code_scales[(row + column) / kFp8Group] = scale;
    }
  }

  const GroupedGemm& args_;
  const Job<Config>& job_;
  const int tile_;
  const uint32_t thread_;
};

// The whole epilogue, in a block whose one warpgroup of multipliers also writes the rows.
template <class Config>
__device__ __forceinline__ void write_results(const GroupedGemm& args, const Job<Config>& job, int tokens,
                                              int tile, Sums<Config>& sums, StagedRun<Config>* staged) {
  static_assert(Config::kWarpgroups == 1);
  constexpr int kRunTokens = StagedRun<Config>::kTokens;
  const uint32_t thread = fresh_thread_index() % kWarpgroupSize;
  sums.apply_factors(args, job, tokens, tile, thread);
  if (args.results.raw != nullptr) return sums.store_raw(args.results, job, tile, thread);
  const typename Sums<Config>::Place place(args.activation.pairs_rows(), thread);
  synchronize_multipliers();
#pragma unroll
  for (int run = 0; run < Sums<Config>::kRuns; ++run) sums.stage(run, place, staged[run]);
  synchronize_multipliers();
#pragma unroll 1
  for (int run = 0; run < Sums<Config>::kRuns; ++run) {
    if (run == 0 || run * kRunTokens < tokens)
      RowWriter<Config>(args, job, tile).write(staged[run], run * kRunTokens, tokens - run * kRunTokens);
  }
}

}  // namespace cuda_backend
