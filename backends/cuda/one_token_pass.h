// Both GEMMs of the routed experts, for a layer of one token. It stands in for ExpertPass in the usual cases.
#pragma once

#include "kernels/one_token.h"
#include "queue.h"
#include "weights.h"

namespace cuda_backend {

class OneTokenPass {
 public:
  static bool suits(const Queue& queue, const Weights& weights, const Routes& routes);

  // Adds the first GEMM.
  OneTokenPass(Queue& queue, const PackedExperts& experts, const Routes& routes, const Rows& x);

  // Each adds the second: for each route's weighted result, or for their sum times `routed_scale`.
  Rows add_routes();
  void add_sum(uint16_t* out, float routed_scale);
  bool can_sum() const {
    return second_.routes.slots > 1 && second_.routes.slots <= OneTokenGemm::kMaxSummedSlots;
  }

 private:
  Queue& queue_;
  const PackedMatrix& w2_;
  OneTokenGemm second_;
};

}  // namespace cuda_backend
