// Both GEMMs of one set of experts. Every intermediate has one row for each route, in the routes' order.
#pragma once

#include "operand.h"
#include "weights.h"

namespace cuda_backend {

enum class WeightOn : uint8_t { Output, Gemm1, Input, Act };

WeightOn read_weight_on(const Call& call);

class ExpertPass {
 public:
  // Experts that are not `routed` are a separate shared one, which has no stages. Sorts the routes at once,
  // so that the input is quantized meanwhile. `routes_ready`: no kernel of this call writes them.
  ExpertPass(Queue& queue, const PackedExperts& experts, const Routes& routes, bool routed,
             bool routes_ready);

  // The first GEMM's input: from 16-bit tokens, or from the call's x_q.
  Operand quantize_input(const Rows& x);
  Operand take_quantized_input();

  // Returns each route's weighted result. They go to `place`, an aligned matrix of the results' width, if the
  // GEMM can write rows of that width.
  Rows add(const Operand& input, uint16_t* place = nullptr);

 private:
  bool wants(const std::string& stage) const { return routed_ && call_.wants(stage); }
  void mark(const char* stage) { queue_.mark(routed_ ? stage : "shared"); }

  Routes token_rows() const;
  Routes on_any_rank() const;
  Rows weigh_inputs(const Rows& x);
  Rows through_dispatch(const Rows& x);
  bool first_gemm_quantizes() const;
  bool gemms_overlap() const;
  Operand add_first_gemm(const TokenOperand& tokens);
  Rows add_second_gemm(const TokenOperand& tokens, uint16_t* place);
  void show_unweighted(GroupedGemm gemm);
  void copy_stage(const std::string& stage, const Rows& rows, int parts = 1);

  Queue& queue_;
  const Call& call_;
  const PackedMatrix& w13_;
  const PackedMatrix& w2_;
  const Scheme& scheme_;
  Routes routes_;
  int64_t count_;
  bool routed_;
  WeightOn weight_on_;
  GroupedGemm scheduled_;
};

}  // namespace cuda_backend
