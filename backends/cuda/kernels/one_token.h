// The GEMMs of a layer that has a single token. Such a call lasts a few memory latencies, so it has a kernel
// with no schedule to look up, which also quantizes its input and sums over the routes. Its bits are those of
// the grouped GEMM.
#pragma once

#include "kernels/grouped_gemm.h"

namespace cuda_backend {

struct OneTokenGemm {
  static constexpr int kMaxColumns = 16384;  // a block keeps its whole input
  static constexpr int kMaxSummedSlots = 8;  // the largest cluster

  // With the dtype bf16. For E4m3, the input is quantized in groups of one step.
  static constexpr bool takes(WeightCode code) {
    return code == WeightCode::Wide || code == WeightCode::E4m3 || code == WeightCode::Mxfp4 ||
           code == WeightCode::Int4;
  }

  Routes routes;
  PackedWeights weights;  // without row scales
  int tiles = 0;          // those that the results need
  Rows input;             // a row for each slot, in aligned vectors
  // The first GEMM has one, which is gated. The second applies the routes' weights instead.
  Activation activation;
  uint16_t* results = nullptr;  // a row for each slot
  int columns = 0;
  int used_columns = 0;  // the activation writes zeros after these
  bool sums = false;     // the results are one row: the sum over the slots, times routed_scale
  float routed_scale = 1;

  __host__ __device__ constexpr bool is_first() const { return activation.gate_table != nullptr; }
};
void launch(const OneTokenGemm& args, const Stream& stream);

}  // namespace cuda_backend
