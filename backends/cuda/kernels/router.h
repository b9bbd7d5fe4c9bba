// From x or logits to top-k ids and weights. docs/ops.md has the steps.
#pragma once

#include "kernels/types.h"

namespace cuda_backend {

enum class Score : uint8_t { None, Softmax, Sigmoid, SqrtSoftplus, SparseMixer };
enum class Post : uint8_t { None, Softmax, Sigmoid, Sum };

struct Router {
  int experts = 0;
  int top_k = 1;
  int n_group = 1;
  int topk_group = 1;
  int n_shared = 0;
  int64_t valid_tokens = INT64_MAX;
  float eps = 0;
  float scale = 1;
  float shared_weight = 1;
  Score score = Score::Softmax;
  Post post = Post::None;
  Dtype logits_dtype = Dtype::F32;
  Dtype score_dtype = Dtype::F32;
  Dtype bias_dtype = Dtype::F32;
  Dtype weight_dtype = Dtype::F32;
  bool zero_nonfinite = false;
  bool group_top2 = true;
  bool mask_zero = false;
};

// In fp32, and in an order that does not depend on the batch.
struct ComputeLogits {
  Rows x;
  Rows weight;
  const float* bias = nullptr;
  float* logits = nullptr;
  Dtype dtype = Dtype::F32;
};
void launch(const ComputeLogits& args, const Stream& stream);

struct ChooseExperts {
  Router router;
  Rows logits;
  const float* bias = nullptr;
  const float* expert_scales = nullptr;
  const int32_t* hash_table = nullptr;  // with input_ids, it replaces the choice
  const void* input_ids = nullptr;
  int64_t vocabulary = 0;
  bool wide_input_ids = true;
  void* ids = nullptr;
  bool wide_ids = false;  // int64
  float* weights = nullptr;
};
void launch(const ChooseExperts& args, const Stream& stream);

// sigmoid(gate . x) for each token, with the sum and the function each rounded once.
struct GateSharedExpert {
  Rows x;
  Rows gate;
  float* weights = nullptr;
};
void launch(const GateSharedExpert& args, const Stream& stream);

}  // namespace cuda_backend
