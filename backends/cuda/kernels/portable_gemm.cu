// The grouped GEMM on mma.sync, for every device from sm_80 on. It shares the packed weights, the jobs and
// the epilogue with the Hopper kernel. A block takes one job. FP8 is widened to fp16, which every such device
// has.
#include "kernels/gemm_rows.cuh"
#include "kernels/mma.cuh"

namespace cuda_backend {
namespace {

constexpr int kStages = 3;

template <class Config>
struct PortableShared {
  struct alignas(128) Stage {
    uint8_t tokens[Config::kTokens][kStepBytes];
    // A step's codes, and the factors of its piece.
    uint8_t weights[Config::kTiles][step_code_bytes(Config::kCode) +
                                    most_factor_words(Config::kCode, Config::kDtype) * kFactorWordBytes];
    float token_scales[Config::kTokens];
    float weight_scales[Config::kTiles][4];
  };
  Stage stages[kStages];
  StagedRun<Config> staged[Sums<Config>::kRuns];
  Job<Config> job;
};

template <class Config>
class PortableGemm {
 public:
  using Shared = PortableShared<Config>;

  __device__ __forceinline__ PortableGemm(const GroupedGemm& args, Shared& shared)
      : args_(args), shared_(shared), job_(shared.job) {}

  __device__ __forceinline__ void run(const JobGrid& grid) {
    if (threadIdx.x < kWarpSize) JobFinder<Config>(args_, grid, blockIdx.x).write(shared_.job);
    __syncthreads();
    if (job_.tokens == 0) return;

    Sums<Config>::prefetch_factors(args_, job_, job_.first_tile, threadIdx.x);
    variant_ = needs_variant<Config::kCode, Config::kDtype>(args_.weights, job_.expert);
    Sums<Config> sums;
#pragma unroll 1
    for (int step = 1 - kStages; step < args_.weights.steps; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      __syncthreads();
      if (step + kStages - 1 < args_.weights.steps) load(step + kStages - 1);
      asm volatile("cp.async.commit_group;" ::: "memory");
      if (step >= 0) multiply(step, sums);
    }
    write_results(args_, job_, job_.tokens, job_.first_tile, sums, shared_.staged);
  }

 private:
  using Stage = typename Shared::Stage;
  using Sum = typename Config::Sum;
  static constexpr bool kFp8 = Config::kCode == WeightCode::E4m3;
  static constexpr int kPieceSteps = piece_steps(Config::kCode);
  static constexpr int kCodeBytes = step_code_bytes(Config::kCode);
  static constexpr int kInstructions = kFp8 ? 2 * kStepInstructions : kStepInstructions;

  __device__ __forceinline__ void load(int step) {
    const PackedWeights& weights = args_.weights;
    const TokenOperand& operand = args_.tokens;
    Stage& stage = shared_.stages[step % kStages];
    for (int tile = 0; tile < Config::kTiles; ++tile) {
      const int64_t piece = weights.piece(job_.expert, job_.first_tile + tile, step / kPieceSteps);
      const uint8_t* from = weights.codes + piece * Config::piece_bytes(weights);
      const int own = threadIdx.x * 16;
      const int own_codes = step % kPieceSteps * kCodeBytes + own;
      const int own_factors = piece_code_bytes(Config::kCode) + own;
#pragma unroll
      for (int byte = 0; byte < kCodeBytes; byte += kWarpgroupSize * 16)
        copy_async_16(shared_address(stage.weights[tile] + byte + own), from + own_codes + byte);
      if (kPieceSteps > 1 && own_factors < Config::piece_bytes(weights))
        copy_async_16(shared_address(stage.weights[tile] + kCodeBytes + own), from + own_factors);
      if (kFp8 && threadIdx.x == 0)
        copy_async_16(shared_address(stage.weight_scales[tile]), weights.block_scales + piece * 4);
    }
    const int chunk = threadIdx.x % 8;
    for (int token = threadIdx.x / 8; token < job_.tokens; token += kWarpgroupSize / 8) {
      const int64_t row = operand.row_of(job_.routes[token]);
      copy_async_16(shared_address(stage.tokens[token]) + swizzled(token, chunk),
                    operand.data + row * operand.pitch + (step * kStepBytes + chunk * 16));
      if (kFp8 && chunk == 0 && operand.block_scales != nullptr) {
        copy_async_4(shared_address(stage.token_scales + token), operand.block_scales +
                                                                     operand.first_scale(job_.expert, row) +
                                                                     step * operand.scale_layout.group_pitch);
      }
    }
  }

  // This thread's register of a fragment: of the 8 rows at `rows`, the `index`th run of 8 columns (16 in
  // INT8).
  __device__ __forceinline__ static uint32_t load_register(const uint8_t* rows, int index) {
    const int row = threadIdx.x % kWarpSize / 4;
    const int quad = threadIdx.x % 4;
    if constexpr (kFp8) {
      const int offset = row * kStepBytes + swizzled(row, index / 2) + index % 2 * 8 + quad * 2;
      const uint32_t codes = *reinterpret_cast<const uint16_t*>(rows + offset);
      return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
    } else {
      const int offset = row * kStepBytes + swizzled(row, index) + quad * 4;
      return *reinterpret_cast<const uint32_t*>(rows + offset);
    }
  }

  __device__ __forceinline__ void load_weights(const uint8_t* tile, int step,
                                               uint32_t (&fragments)[kInstructions][4]) const {
    if constexpr (is_widened(Config::kCode)) {
      with_widening<Config::kCode, Config::kDtype>(variant_, [&](auto variant) {
        using Codes = StepCodes<Config::kCode, Config::kDtype, decltype(variant)::value>;
        const Codes codes(args_.weights, tile, tile + kCodeBytes, step % kPieceSteps, threadIdx.x);
        codes.template widen<0>(fragments);
        codes.template widen<2>(fragments + 2);
      });
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kInstructions; ++i) {
        const int offset = (threadIdx.x / kWarpSize * 16 + i % 2 * 8) * kStepBytes;
        fragments[i / 4][i % 4] = load_register(tile + offset, i / 2);
      }
    }
  }

  __device__ __forceinline__ void promote(const Stage& stage, int tile, int first_token, const float* partial,
                                          float* sums) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = first_token + threadIdx.x % 4 * 2 + i % 2;
      const float token_scale = args_.tokens.block_scales != nullptr ? stage.token_scales[token] : 1;
      sums[i] = fmaf(partial[i], token_scale * stage.weight_scales[tile][i / 2], sums[i]);
    }
  }

  __device__ __forceinline__ void multiply(int step, Sums<Config>& sums) const {
    const Stage& stage = shared_.stages[step % kStages];
    uint32_t weights[Config::kTiles][kInstructions][4];
#pragma unroll
    for (int tile = 0; tile < Config::kTiles; ++tile) load_weights(stage.weights[tile], step, weights[tile]);
#pragma unroll
    for (int first = 0; first < Config::kTokens; first += 8) {
      if (first % 16 == 0 && first >= job_.tokens) break;
      uint32_t tokens[kInstructions][2];
#pragma unroll
      for (int i = 0; i < 2 * kInstructions; ++i)
        tokens[i / 2][i % 2] = load_register(stage.tokens[first], i);
#pragma unroll
      for (int tile = 0; tile < Config::kTiles; ++tile) {
        Sum* own = sums.of_tile(tile) + first / 2;
        Sum partial[4] = {};
#pragma unroll
        for (int i = 0; i < kInstructions; ++i)
          mma<kFp8 ? MmaInput::Fp16 : Config::kInput>(kFp8 ? partial : own, weights[tile][i], tokens[i]);
        if constexpr (kFp8) promote(stage, tile, first, partial, own);
      }
    }
  }

  const GroupedGemm& args_;
  Shared& shared_;
  const Job<Config>& job_;
  bool variant_ = false;
};

template <class Config>
__global__ void __launch_bounds__(kWarpgroupSize)
    portable_gemm(const __grid_constant__ GroupedGemm args, const __grid_constant__ JobGrid grid) {
  extern __shared__ __align__(128) uint8_t memory[];
  PortableGemm<Config>(args, *reinterpret_cast<PortableShared<Config>*>(memory)).run(grid);
}

}  // namespace

void launch_portable(const GroupedGemm& args, Stream stream) {
  stream.overlap = false;  // sm_80's code has no instruction to wait with
  using Code = WeightCode;
  visit_config<Path::Portable, Code::Wide, Code::E4m3, Code::Int8, Code::Byte, Code::Mxfp4, Code::Nvfp4,
               Code::Int4>(args.weights, [&](auto config) {
    using Config = decltype(config);
    static_assert(sizeof(PortableShared<Config>) <= size_t{99} * 1024,
                  "sm_86, sm_89 and sm_120 have no more");
    const JobGrid jobs{Config::kTiles, ceil_div(args.tiles, Config::kTiles)};
    const int64_t blocks = int64_t{jobs.jobs_per_batch} * args.schedule.max_batches;
    launch_kernel(portable_gemm<Config>, {blocks, kWarpgroupSize, sizeof(PortableShared<Config>), true},
                  stream, args, jobs);
  });
}

}  // namespace cuda_backend
