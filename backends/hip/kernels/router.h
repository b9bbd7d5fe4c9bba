// The kernels of the router, and of a shared expert's gate. docs/ops.md has the rules.
#pragma once

#include "kernels/types.h"

namespace hip_backend {

struct ComputeLogits {
  static constexpr int kThreads = 256;
  Rows x;
  Rows weight;
  const float* bias;
  Element rounding;
  float* logits;
};

enum class Score : uint8_t { None, Softmax, Sigmoid, SqrtSoftplus };
enum class Normalization : uint8_t { None, Softmax, Sigmoid, Sum };

struct RouterRules {
  Score score;
  Normalization normalization;
  Element logits_type;
  Element score_type;
  Element bias_type;
  Element weight_type;
  bool zero_nonfinite;
  bool group_top2;
  bool mask_zero;
  int top_k;
  int groups;
  int kept_groups;
  int appended;  // shared experts
  int64_t valid_tokens;
  float eps;
  float scale;
  float appended_weight;
};

struct HashRouting {
  const int32_t* table = nullptr;
  int64_t vocabulary = 0;
  const void* token_ids = nullptr;
  bool wide_ids = false;
};

// One block for each token.
struct ChooseExperts {
  static constexpr int kThreads = 64;
  // What every device gives a block without being asked.
  static constexpr size_t kMostSharedBytes = size_t{48} << 10;

  RouterRules rules;
  Rows logits;
  const float* bias;
  HashRouting hash;
  int32_t* ids;
  float* weights;

  size_t shared_bytes() const {
    return kThreads * sizeof(uint64_t) +
           sizeof(float) * (size_t{2} * logits.columns + rules.groups + rules.top_k);
  }
};

// sigmoid(gate * x), with the dot product and the function each correctly rounded.
struct GateSharedExpert {
  static constexpr int kThreads = 64;
  Rows x;
  Rows gate;
  float* out;
};

void launch(const ComputeLogits& kernel, hipStream_t stream);
void launch(const ChooseExperts& kernel, hipStream_t stream);
void launch(const GateSharedExpert& kernel, hipStream_t stream);

}  // namespace hip_backend
