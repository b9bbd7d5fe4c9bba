// The grouped GEMM on mma.sync, for every device from sm_80 on. It shares the packed weights, the jobs and
// the epilogue with the Hopper kernel. A block takes one job. FP8 is widened to fp16, which every such device
// has.
#include "kernels/gemm_epilogue.cuh"

namespace cuda_backend {
namespace {

constexpr int kStages = 3;

template <class Config>
struct PortableShared {
  struct alignas(128) Stage {
    uint8_t tokens[Config::kTokens][kStepBytes];
    uint8_t weights[Config::kTiles][Config::kTileBytes];
    float token_scales[Config::kTokens];
    float weight_scales[Config::kTiles][4];
  };
  Stage stages[kStages];
  Transposed<Config> transposed;
  Job<Config> job;
};

#define MOECHECK_MMA(shape, sum)                                                                   \
  asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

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

    const Epilogue<Config> epilogue(args_, job_, shared_.transposed, job_.first_tile, threadIdx.x);
    epilogue.prefetch_factors();
    Sums<Config> sums{};
#pragma unroll 1
    for (int step = 1 - kStages; step < args_.weights.steps; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      __syncthreads();
      if (step + kStages - 1 < args_.weights.steps) load(step + kStages - 1);
      asm volatile("cp.async.commit_group;" ::: "memory");
      if (step >= 0) multiply(shared_.stages[step % kStages], sums);
    }
    epilogue.run(sums);
  }

 private:
  using Stage = typename Shared::Stage;
  using Sum = typename Config::Sum;
  static constexpr bool kFp8 = Config::kCode == WeightCode::E4m3;
  static constexpr int kInstructions = kFp8 ? 2 * kStepInstructions : kStepInstructions;

  __device__ __forceinline__ void load(int step) {
    const PackedWeights& weights = args_.weights;
    const TokenOperand& operand = args_.tokens;
    Stage& stage = shared_.stages[step % kStages];
    for (int tile = 0; tile < Config::kTiles; ++tile) {
      const int64_t piece = weights.piece(job_.expert, job_.first_tile + tile, step);
      for (int byte = threadIdx.x * 16; byte < Config::kTileBytes; byte += kWarpgroupSize * 16) {
        copy_async_16(shared_address(stage.weights[tile] + byte),
                      weights.codes + piece * Config::kTileBytes + byte);
      }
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

  __device__ __forceinline__ void load_weights(const uint8_t* tile,
                                               uint32_t (&fragments)[kInstructions][4]) const {
    if constexpr (is_widened(Config::kCode)) {
      with_widening<Config::kCode, Config::kDtype>(args_.weights, [&](auto variant) {
        widen_step<Config::kCode, Config::kDtype, decltype(variant)::value>(tile, threadIdx.x, fragments);
      });
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kInstructions; ++i) {
        const int offset = (threadIdx.x / kWarpSize * 16 + i % 2 * 8) * kStepBytes;
        fragments[i / 4][i % 4] = load_register(tile + offset, i / 2);
      }
    }
  }

  __device__ __forceinline__ static void mma(Sum* d, const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    if constexpr (Config::kCode == WeightCode::Int8) {
      MOECHECK_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
      // NOLINTNEXTLINE(bugprone-branch-clone): the check does not read the instructions
    } else if constexpr (kFp8 || Config::kDtype == Dtype::Fp16) {
      MOECHECK_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    } else {
      MOECHECK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    }
  }

  __device__ __forceinline__ void promote(const Stage& stage, int tile, int first_token, const float* partial,
                                          float* sums) const {
    const float weight_scale = stage.weight_scales[tile][threadIdx.x / kWarpSize];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = first_token + threadIdx.x % 4 * 2 + i % 2;
      const float token_scale = args_.tokens.block_scales != nullptr ? stage.token_scales[token] : 1;
      sums[i] = fmaf(partial[i], token_scale * weight_scale, sums[i]);
    }
  }

  __device__ __forceinline__ void multiply(const Stage& stage, Sums<Config>& sums) const {
    uint32_t weights[Config::kTiles][kInstructions][4];
#pragma unroll
    for (int tile = 0; tile < Config::kTiles; ++tile) load_weights(stage.weights[tile], weights[tile]);
#pragma unroll
    for (int first = 0; first < Config::kTokens; first += 8) {
      if (first % 16 == 0 && first >= job_.tokens) break;
      uint32_t tokens[kInstructions][2];
#pragma unroll
      for (int i = 0; i < 2 * kInstructions; ++i)
        tokens[i / 2][i % 2] = load_register(stage.tokens[first], i);
#pragma unroll
      for (int tile = 0; tile < Config::kTiles; ++tile) {
        Sum* own = sums.of_tile[tile] + first / 2;
        Sum partial[4] = {};
#pragma unroll
        for (int i = 0; i < kInstructions; ++i) mma(kFp8 ? partial : own, weights[tile][i], tokens[i]);
        if constexpr (kFp8) promote(stage, tile, first, partial, own);
      }
    }
  }

  const GroupedGemm& args_;
  Shared& shared_;
  const Job<Config>& job_;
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
