#pragma once

#include "call.h"

namespace cpu_backend {

// Ids and weights, `slots` for each token.
struct Choices {
  int64_t slots = 0;
  std::vector<int32_t> ids;  // -1: no expert
  std::vector<float> weights;
};

class Router {
 public:
  explicit Router(const Call& call);

  // Also writes whichever of "logits", "topk_ids" and "topk_weights" the call wants.
  Choices run() const;

 private:
  enum class Score : uint8_t { Softmax, None, Sigmoid, SqrtSoftplus, SparseMixer };
  enum class Post : uint8_t { None, Softmax, Sigmoid, Sum };

  Rows logits() const;
  void score(std::span<float> values) const;
  void mask_groups(std::span<float> values) const;
  void select(std::span<const float> scores, std::span<const float> bias, std::span<int32_t> ids) const;
  void look_up(int64_t token, int64_t experts, std::span<int32_t> ids) const;
  void normalize(std::span<float> weights) const;

  const Call& call_;
  int64_t top_k_;
  Score score_;
  Post post_;
  bool nan_to_zero_;
  bool best_two_;
  bool mask_with_zero_;
  int64_t groups_;
  int64_t kept_groups_;
  float eps_;
  float scale_;
  Type logits_type_;
  Type score_type_;
  Type bias_type_;
  Type weight_type_;
};

float sigmoid(float value);

}  // namespace cpu_backend
