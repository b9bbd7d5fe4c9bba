// A block of the one-token kernel takes a run of one route's tiles. Its warpgroup multiplies, and a fifth
// warp streams the weights. Where the routes are summed, the blocks with the same tiles are a cluster.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/gemm_config.cuh"
#include "kernels/hopper.cuh"
#include "kernels/one_token.h"
#include "kernels/quantize.cuh"
#include "kernels/routes.cuh"
#include "kernels/wgmma.cuh"

namespace cuda_backend {

// The start of a block's shared memory. The input follows it.
struct alignas(16) OneTokenControl {
  static constexpr int kMaxStages = 24;  // each holds one piece

  Ring<kMaxStages> ring;
  float tile_scales[kMaxStages][4];
  float input_scales[OneTokenGemm::kMaxColumns / kFp8Group];
  Barrier summands_arrived;
  int32_t expert;
};

struct OneTokenPlan {
  int block_tiles;
  int stages;
  int input_vectors;  // whole pieces, and as many for each lane of a warp
  int codes_offset;
  int summands_offset;  // [slot][row of the block], as floats
  int weights_offset;
};

template <class Config>
class OneTokenBlock {
 public:
  static constexpr int kThreads = kWarpgroupSize + kWarpSize;

  __device__ __forceinline__ OneTokenBlock(const OneTokenGemm& args, const OneTokenPlan& plan,
                                           uint8_t* memory)
      : args_(args), plan_(plan), memory_(memory) {}

  __device__ __forceinline__ void run() {
    const int warp = uniform(threadIdx.x / kWarpSize);
    const bool loads = warp == kWarpgroupSize / kWarpSize;
    // The first GEMM lets the second start only after its wait, so that one finds the routes ready.
    if (loads) {
      if (args_.is_first()) wait_for_previous_kernel();
      const int expert = routed_expert(args_.routes, 0, slot());
      if (elect_one()) control().expert = expert;
    } else {
      if (elect_one()) initialize_barriers(warp);
      if (args_.is_first())
        ask_for_input();  // later it would wait behind all the weights that the ring holds
    }
    args_.sums ? synchronize_cluster() : __syncthreads();
    expert_ = uniform(control().expert);
    if (loads) {
      if (expert_ >= 0 && elect_one()) load_weights();
      __syncwarp();
      return let_next_kernel_start();
    }
    if (expert_ >= 0) {
      multiply();
    } else {
      wait_for_previous_kernel();
      asm volatile("cp.async.wait_all;" ::: "memory");
      for (int row = threadIdx.x; args_.sums && row < rows(); row += kWarpgroupSize) send_summand(row, 0);
    }
    if (args_.sums && slot() == 0) sum_routes();
  }

 private:
  static constexpr WeightCode kCode = Config::kCode;
  static constexpr Dtype kDtype = Config::kDtype;
  static constexpr int kWidth = 16;  // of wgmma, whose first column is the token

  __device__ __forceinline__ static int slot() { return blockIdx.x; }
  __device__ __forceinline__ int first_tile() const { return blockIdx.y * plan_.block_tiles; }
  __device__ __forceinline__ int end_tile() const {
    return min(first_tile() + plan_.block_tiles, args_.tiles);
  }
  __device__ __forceinline__ int rows() const { return (end_tile() - first_tile()) * kTileRows; }

  __device__ __forceinline__ OneTokenControl& control() const {
    return *reinterpret_cast<OneTokenControl*>(memory_);
  }
  __device__ __forceinline__ Packed* input() const { return reinterpret_cast<Packed*>(&control() + 1); }
  __device__ __forceinline__ uint8_t* input_codes() const { return memory_ + plan_.codes_offset; }
  __device__ __forceinline__ float* summands(int slot) const {
    return reinterpret_cast<float*>(memory_ + plan_.summands_offset) + slot * plan_.block_tiles * kTileRows;
  }
  __device__ __forceinline__ uint8_t* staged_piece() const {
    return memory_ + plan_.weights_offset + stage_.slot * Config::piece_bytes(args_.weights);
  }
  __device__ __forceinline__ const uint16_t* given_input() const {
    return static_cast<const uint16_t*>(args_.input.data) + slot() * args_.input.pitch;
  }
  __device__ __forceinline__ const float* bias(int tile) const {
    return args_.weights.row_bias + (int64_t{expert_} * args_.weights.tiles + tile) * kTileRows;
  }

  __device__ __forceinline__ void initialize_barriers(int warp) const {
#pragma unroll 1
    for (int stage = warp; stage < plan_.stages; stage += kWarpgroupSize / kWarpSize)
      control().ring.initialize(stage, 1, kWarpgroupSize);
    if (warp == 0 && args_.sums) {
      control().summands_arrived.initialize(1);
      control().summands_arrived.arrive_and_expect(args_.routes.slots * rows() * sizeof(float));
    }
    fence_async_proxy();
  }

  __device__ __forceinline__ void load_weights() {
    constexpr int kScaleBytes = Config::kBlockScaled ? sizeof(OneTokenControl::tile_scales[0]) : 0;
    const PackedWeights& weights = args_.weights;
    const int bytes = Config::piece_bytes(weights);
    const uint64_t policy = cache_policy(true);
    // The next kernel's weights should follow these without a gap, but not compete with them.
    constexpr int kPiecesDuringLaunch = 20;
    int until_launch = (end_tile() - first_tile()) * weights.pieces - kPiecesDuringLaunch;
    if (until_launch <= 0) let_next_kernel_start();
#pragma unroll 1
    for (int tile = first_tile(); tile < end_tile(); ++tile) {
      int64_t piece = weights.piece(expert_, tile, 0);
#pragma unroll 1
      for (int left = weights.pieces; left > 0;
           --left, piece += kTileMultiple, stage_.advance(plan_.stages)) {
        control().ring.wait_free(stage_);
        Barrier& full = control().ring.full[stage_.slot];
        full.arrive_and_expect(bytes + kScaleBytes);
        copy_bulk(staged_piece(), weights.codes + piece * bytes, bytes, full, policy);
        if constexpr (Config::kBlockScaled) {
          copy_bulk(control().tile_scales[stage_.slot], weights.block_scales + piece * 4, kScaleBytes, full,
                    cache_policy(false));
        }
        if (--until_launch == 0) let_next_kernel_start();
      }
    }
  }

  __device__ __forceinline__ void multiply() {
    const bool variant = needs_variant<kCode, kDtype>(args_.weights, expert_);
    if (args_.weights.row_bias != nullptr && threadIdx.x == 0)
      prefetch_bulk(bias(first_tile()), rows() * sizeof(float));
    if (!args_.is_first()) {
      route_weight_ = route_weight(args_.routes, 0, slot());
      ask_for_input();
    }
    take_input();
    if constexpr (is_widened(kCode)) {
      with_widening<kCode, kDtype>(uniform(variant) != 0,
                                   [&](auto known) { multiply_widened<decltype(known)::value>(); });
    } else {
      for (int tile = first_tile(); tile < end_tile(); ++tile) multiply_direct(tile);
    }
  }

  __device__ __forceinline__ void ask_for_input() const {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int vector = threadIdx.x; vector < plan_.input_vectors; vector += kWarpgroupSize) {
      const bool padding = vector * kVector >= args_.input.columns;
      copy_async_16_or_zeros(shared_address(input() + vector),
                             given_input() + (padding ? 0 : vector * kVector), padding);
    }
  }

  __device__ __forceinline__ void take_input() const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    if constexpr (Config::kBlockScaled) {
      constexpr int kGroupVectors = kFp8Group / kVector;
#pragma unroll 1
      for (int vector = threadIdx.x; vector < plan_.input_vectors; vector += kWarpgroupSize) {
        const Floats values = unpack(kDtype, load_aligned(input() + vector));
        const float scale = fp8_group_scale(largest_magnitude<kGroupVectors>(values));
        reinterpret_cast<uint2*>(input_codes())[vector] = encode_e4m3(times(values, fp8_group_factor(scale)));
        if (vector % kGroupVectors == 0) control().input_scales[vector / kGroupVectors] = scale;
      }
    }
    if (!is_widened(kCode)) fence_async_proxy();
    synchronize_multipliers();
  }

  // In FP8 each step is a chain of its own, which is scaled and added in fp32.
  __device__ __forceinline__ void multiply_direct(int tile) {
    const auto* row = Config::kBlockScaled ? input_codes() : reinterpret_cast<const uint8_t*>(input());
    float chain[kWidth / 2] = {};
    float2 promoted{};
#pragma unroll 1
    for (int step = 0; step < args_.weights.pieces; ++step, stage_.advance(plan_.stages)) {
      const MatrixDescriptor weights(staged_piece());
      const RowDescriptor token(row + step * kStepBytes);
      control().ring.wait_full(stage_);
      pin<kWidth / 2>(chain);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kStepInstructions; ++i)
        wgmma<Config::kInput, kWidth>(chain, weights[i], token[i],
                                      i > 0 || (!Config::kBlockScaled && step > 0));
      wgmma_commit();
      float products[2] = {};
      if constexpr (Config::kBlockScaled) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          products[i] = control().input_scales[step] * control().tile_scales[stage_.slot][i];
        pin<2>(products);
      }
      wgmma_wait<0>();
      pin<kWidth / 2>(chain);
      control().ring.free[stage_.slot].arrive();
      promoted = {fmaf(chain[0], products[0], promoted.x), fmaf(chain[2], products[1], promoted.y)};
    }
    finish(tile, Config::kBlockScaled ? promoted : float2{chain[0], chain[2]});
  }

  // A warp has its scheduler almost to itself, so it must hide its own latencies. While it multiplies a set
  // of two instructions, it widens the next set, reads the next piece's codes, and asks whether the piece
  // after that has come. What it reads after the last piece is stale, and is neither multiplied nor freed.
  template <bool kVariant>
  __device__ __forceinline__ void multiply_widened() {
    using Codes = StepCodes<kCode, kDtype, kVariant>;
    constexpr int kSets = piece_steps(kCode) * kStepInstructions / 2;
    constexpr int kInputPieceBytes = piece_steps(kCode) * kStepBytes;
    auto& ring = control().ring;
    uint32_t own_input = shared_address(input() + threadIdx.x % kWarpSize / 8);
    pin<1>(&own_input);  // or each turn would compute it again
    Codes codes[2];
    uint32_t fragments[kSets][2][4];
    uint32_t token[kSets][4];
    int unread = (end_tile() - first_tile()) * args_.weights.pieces - 1;
    const auto read_codes = [&](int step) {
      codes[step] = Codes(args_.weights, staged_piece() + step * step_code_bytes(kCode),
                          staged_piece() + piece_code_bytes(kCode), step, threadIdx.x);
      if (step == 0) return;
      if (unread >= 0) ring.free[stage_.slot].arrive();
      stage_.advance(plan_.stages);
    };
    const auto prepare = [&](int piece, int set) {
      load_matrices(own_input + piece * kInputPieceBytes + set * (kInputPieceBytes / kSets), token[set]);
      if (set % 2 == 0) return codes[set / 2].template widen<0>(fragments[set]);
      codes[set / 2].template widen<2>(fragments[set]);
      read_codes(set / 2);
    };
    ring.wait_full(stage_);
    read_codes(0);
    read_codes(1);
    prepare(0, 0);
    bool waits = unread > 0;
#pragma unroll 1
    for (int tile = first_tile(); tile < end_tile(); ++tile) {
      float sums[4] = {};
      int piece = 0;
#pragma unroll 1
      do {
        if (__builtin_expect(waits, 0)) ring.wait_full(stage_);
        Cursor ahead = stage_;
        ahead.advance(plan_.stages);
        waits = __any_sync(kAllLanes, !ring.is_full(ahead) & (--unread > 0));
#pragma unroll
        for (int set = 0; set < kSets; ++set) {
          mma<Config::kInput>(sums, fragments[set][0], token[set]);
          mma<Config::kInput>(sums, fragments[set][1], token[set] + 2);
          if (set + 1 == kSets) piece = piece + 1 < args_.weights.pieces ? piece + 1 : 0;
          prepare(piece, (set + 1) % kSets);
        }
      } while (piece > 0);
      finish(tile, {sums[0], sums[2]});
    }
  }

  // The first of every four lanes has the sums of two rows that are eight apart.
  __device__ __forceinline__ void finish(int tile, float2 sums) const {
    const int row = threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
    const bool has_sums = threadIdx.x % 4 == 0;
    if (args_.weights.row_bias != nullptr)
      sums = {sums.x + __ldg(bias(tile) + row), sums.y + __ldg(bias(tile) + row + 8)};
    const Packed pair{{pack_pair(kDtype, sums.x * route_weight_, sums.y * route_weight_)}};
    uint16_t* results = args_.results + slot() * args_.columns;
    if (args_.is_first()) {
      const Packed up{{pair[1]}};
      const Packed h = args_.activation.is_bf16_silu ? activate_bf16_silu(pair, up)
                                                     : activate(args_.activation, kDtype, pair, up);
      const int column = tile * (kTileRows / 2) + threadIdx.x / 4;
      if (has_sums) results[column] = column < args_.used_columns ? h[0] : 0;
    } else if (args_.sums) {
      const int block_row = (tile - first_tile()) * kTileRows + row;
      if (has_sums) send_summand(block_row, widen(kDtype, pair[0]));
      if (has_sums) send_summand(block_row + 8, widen(kDtype, pair[1]));
    } else {
      const int column = tile * kTileRows + row;
      if (has_sums && column < args_.columns) results[column] = pair[0];
      if (has_sums && column + 8 < args_.columns) results[column + 8] = pair[1];
    }
  }

  __device__ __forceinline__ void send_summand(int row, float value) const {
    send_to_block(0, summands(slot()) + row, __float_as_uint(value), control().summands_arrived);
  }

  __device__ __forceinline__ void sum_routes() const {
    control().summands_arrived.wait(0);
    const int first_column = first_tile() * kTileRows;
#pragma unroll 1
    for (int row = threadIdx.x; row < min(rows(), args_.columns - first_column); row += kWarpgroupSize) {
      float sum = 0;
#pragma unroll
      for (int slot = 0; slot < OneTokenGemm::kMaxSummedSlots; ++slot)
        sum += slot < args_.routes.slots ? summands(slot)[row] : 0;
      args_.results[first_column + row] = narrow(kDtype, sum * args_.routed_scale);
    }
  }

  const OneTokenGemm& args_;
  const OneTokenPlan& plan_;
  uint8_t* const memory_;
  Cursor stage_;
  int expert_ = 0;
  float route_weight_ = 1;
};

template <class Config>
__global__ void __launch_bounds__(OneTokenBlock<Config>::kThreads, 4)
    one_token_gemm(const __grid_constant__ OneTokenGemm args, const __grid_constant__ OneTokenPlan plan) {
  extern __shared__ __align__(1024) uint8_t shared[];
  // Otherwise the compiler computes every address in each lane.
  auto* memory = static_cast<uint8_t*>(__cvta_shared_to_generic(uniform(shared_address(shared))));
  OneTokenBlock<Config>(args, plan, memory).run();
}

// All blocks are resident at once, and leave half of each multiprocessor to the other GEMM.
template <WeightCode kCode>
void launch_one_token(const OneTokenGemm& args, const Stream& stream) {
  using Config = GemmConfig<Path::FewTokens, kCode, Dtype::Bf16>;
  constexpr int kSwizzleBytes = 1024;
  constexpr int kReservedBytes = 1024;  // by the system, for each block
  const int slots = args.routes.slots;
  const int pieces = args.weights.pieces;
  const int piece_bytes = args.weights.piece_bytes();
  // Long rings stream better, but widening gains from more warps, and the second GEMM's short rows do too.
  const int most_resident = !args.is_first() ? 4 : is_widened(kCode) ? 2 : 1;
  OneTokenPlan plan{};
  plan.block_tiles = ceil_div(args.tiles, std::max(1, most_resident * stream.multiprocessors / slots));
  const int runs = ceil_div(args.tiles, plan.block_tiles);
  const int resident = ceil_div(runs * slots, stream.multiprocessors);

  plan.input_vectors = round_up(pieces * piece_steps(kCode) * step_columns(kCode) / kVector, kWarpSize);
  plan.codes_offset = sizeof(OneTokenControl) + plan.input_vectors * sizeof(Packed);
  const int code_bytes = Config::kBlockScaled ? plan.input_vectors * kVector : 0;
  plan.summands_offset = plan.codes_offset + code_bytes + RowDescriptor::kOverrunBytes;
  const int summand_bytes = args.sums ? slots * plan.block_tiles * kTileRows * sizeof(float) : 0;
  plan.weights_offset = round_up(plan.summands_offset + summand_bytes, kSwizzleBytes);

  // Blocks of just over half cannot crowd onto the multiprocessors that the first GEMM leaves first. Large
  // clusters would then not all fit.
  const bool spreads = !args.is_first() && resident == 1 && slots <= 2;
  const int budget = (spreads ? 115 : 113) * 1024 / resident - kReservedBytes;
  constexpr int kLeastStages = 2;
  const int useful_stages = std::min(plan.block_tiles * pieces, int{OneTokenControl::kMaxStages});
  plan.stages = std::max(std::min((budget - plan.weights_offset) / piece_bytes, useful_stages), kLeastStages);
  const size_t bytes = std::max(plan.weights_offset + plan.stages * piece_bytes, spreads ? budget : 0);
  const Grid grid{slots, OneTokenBlock<Config>::kThreads, bytes, true, args.sums ? slots : 1, runs};
  launch_kernel(one_token_gemm<Config>, grid, stream, args, plan);
}

}  // namespace cuda_backend
