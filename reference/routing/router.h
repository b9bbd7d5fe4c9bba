// One router that covers every model's; docs/ops.md gives the steps.
#pragma once

#include <optional>

#include "reference/core/params.h"
#include "reference/core/tensor.h"
#include "reference/formats/format.h"

namespace moecheck {

struct Problem;

enum class Score : uint8_t { None, Softmax, Sigmoid, SqrtSoftplus, SparseMixer };
enum class GroupScore : uint8_t { Top2, Max };
enum class GroupMask : uint8_t { MinusInfinity, Zero };
enum class Normalization : uint8_t { None, Softmax, Sigmoid, Sum };

struct Router {
  int64_t top_k = 1;
  const Format* logits_dtype = &kF32;
  Score score = Score::Softmax;
  const Format* score_dtype = &kF32;
  bool zero_nonfinite_scores = false;
  const Format* bias_dtype = &kF32;
  int64_t n_group = 1;
  int64_t topk_group = 1;
  GroupScore group_score = GroupScore::Top2;
  GroupMask mask = GroupMask::MinusInfinity;
  Normalization post = Normalization::None;
  float eps = 0;  // of the sum, or SparseMixer's jitter
  float scale = 1;
  int64_t n_shared = 0;
  float shared_weight = 1;
  const Format* weight_dtype = &kF32;
  std::optional<int64_t> valid_tokens;

  bool operator==(const Router&) const = default;
};

// The keys have no "routing." prefix here.
Router router_from_params(const Params& params);
Params to_params(const Router& router);
// Refuses a router that cannot choose among so many experts.
void check_router(const Router& router, int64_t experts);

struct Routing {
  Tensor ids;      // I32 [T, K + n_shared]
  Tensor weights;  // F32, the same shape
};

// F32 [T, E]: the problem's "logits", or the exact router GEMM of its "x", "router_weight" and "router_bias".
Tensor router_logits(const Router& router, const Problem& problem);

// Reads the problem's "bias", "expert_scale", "tid2eid" and "input_ids", where it has them.
Routing route(const Router& router, const Tensor& logits, const Problem& problem);

}  // namespace moecheck
