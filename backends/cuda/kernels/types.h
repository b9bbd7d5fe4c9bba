// What the host code and the kernels both know.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace cuda_backend {

enum class Dtype : uint8_t { Bf16, Fp16, F32 };
enum class ScaleCode : uint8_t { None, F32, Dtype, E8m0, E4m3 };
enum class MmaInput : uint8_t { Bf16, Fp16, E4m3, Int8 };

template <class T>
__host__ __device__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
__host__ __device__ constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Where a kernel is launched.
struct Stream {
  cudaStream_t handle = nullptr;
  int multiprocessors = 0;
  // The kernel may start before the previous one ends (programmatic dependent launch). It then waits itself,
  // before it reads that kernel's results and in any case before it ends, so that completion stays in order.
  bool overlap = false;
};

// A matrix of values whose rows may be padded.
struct Rows {
  const void* data = nullptr;
  int64_t count = 0;
  int64_t pitch = 0;  // in elements
  int columns = 0;
  Dtype dtype = Dtype::Bf16;
};

// Where the scales of groups lie. Rows come in runs, each of which may hold its scales by column.
struct ScaleLayout {
  uint32_t row_pitch = 0;
  uint32_t group_pitch = 1;
  uint32_t run_gap = 0;  // added for each earlier run
  uint32_t run_rows = UINT32_MAX;
  bool packed = false;  // pitches count words, each with the exponents of four groups

  __host__ __device__ constexpr int64_t index(uint32_t row, int group) const {
    const int64_t first = int64_t{row} * row_pitch + (run_gap != 0 ? int64_t{row / run_rows} * run_gap : 0);
    return packed ? (first + int64_t{group / 4} * group_pitch) * 4 + group % 4
                  : first + int64_t{group} * group_pitch;
  }
};

// The physical copies of each logical expert.
struct Replicas {
  const int32_t* counts = nullptr;  // null: ids are physical
  const int32_t* ids = nullptr;     // [experts][pitch]
  int pitch = 0;
  uint32_t token_factor = 1;  // token t takes copy t * token_factor % count
};

// Rows that come grouped by expert, each of which is a route.
struct RowGroups {
  const int32_t* counts = nullptr;
  int capacity = 0;   // masked rows: experts start so far apart, and there are no ids
  int alignment = 0;  // contiguous rows: each expert starts at the next multiple of it
  int expected = 0;   // a guess of an expert's count

  __host__ __device__ constexpr bool exist() const { return capacity > 0 || alignment > 0; }
};

// Which expert each route goes to. Route r is slot r % slots of token r / slots.
struct Routes {
  const void* ids = nullptr;              // null: every token goes to expert 0
  const float* weights = nullptr;         // null: 1
  const float* shared_weights = nullptr;  // of the fused shared expert, for each token; null: 1
  const int32_t* expert_map = nullptr;
  Replicas replicas;
  RowGroups groups;
  int64_t ids_pitch = 0;
  int64_t weights_pitch = 0;
  int tokens = 0;
  int top_k = 1;
  int slots = 1;    // one more than top_k with a fused shared expert, which is packed after the local ones
  int experts = 1;  // that an id can name
  int local_experts = 1;
  int ep_size = 1;
  int ep_rank = 0;
  float shared_factor = 1;  // multiplies the fused shared expert's weight
  bool wide_ids = false;    // int64
};

// The routes that send each of `rows` rows to expert 0.
inline Routes every_row(int64_t rows) {
  Routes routes;
  routes.tokens = static_cast<int>(rows);
  return routes;
}

// Both tables are indexed by the bits of a 16-bit value.
struct Activation {
  static constexpr int kTableEntries = 1 << 16;

  const uint16_t* gate_table = nullptr;  // D(f(g)), after the limit
  const float* up_table = nullptr;       // null: the second factor is clamp(u, limit) + beta
  float limit = 0;
  float beta = -0.0F;       // adding -0 changes nothing
  bool adjusts_up = false;  // by the limit or beta
  bool gated = true;
  bool is_bf16_silu = false;  // and gated, with no parameter

  __host__ __device__ constexpr bool pairs_rows() const { return gate_table != nullptr && gated; }
};

}  // namespace cuda_backend
