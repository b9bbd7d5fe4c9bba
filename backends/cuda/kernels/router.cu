#include "kernels/launch.cuh"
#include "kernels/quantize.cuh"
#include "kernels/router.h"

namespace cuda_backend {
namespace {

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

constexpr int kLogitTile = 4;  // a warp takes this many tokens by this many experts

__global__ void compute_logits(const __grid_constant__ ComputeLogits args) {
  follow_previous_kernel();
  const int experts = args.weight.count;
  const int64_t warp = grid_thread() / kWarpSize;
  const int64_t first_token = warp / ceil_div(experts, kLogitTile) * kLogitTile;
  const int first_expert = warp % ceil_div(experts, kLogitTile) * kLogitTile;
  if (first_token >= args.x.count) return;

  float sums[kLogitTile][kLogitTile] = {};
  for (int column = lane() * kVector; column < args.x.columns; column += kWarpSize * kVector) {
    Floats tokens[kLogitTile];
    Floats weights[kLogitTile];
#pragma unroll
    for (int i = 0; i < kLogitTile; ++i) {
      tokens[i] = load_floats(args.x, min(first_token + i, args.x.count - 1), column);
      weights[i] = load_floats(args.weight, min(first_expert + i, experts - 1), column);
    }
#pragma unroll
    for (int i = 0; i < kLogitTile * kLogitTile * kVector; ++i) {
      const int t = i % kLogitTile;
      const int e = i / kLogitTile % kLogitTile;
      const int k = i / (kLogitTile * kLogitTile);
      sums[t][e] = fmaf(tokens[t][k], weights[e][k], sums[t][e]);
    }
  }
  float own = 0;
#pragma unroll
  for (int i = 0; i < kLogitTile * kLogitTile; ++i) {
    const float sum = warp_sum(sums[i / kLogitTile][i % kLogitTile]);
    if (i == lane()) own = sum;
  }
  const int64_t token = first_token + lane() / kLogitTile;
  const int expert = first_expert + lane() % kLogitTile;
  if (lane() >= kLogitTile * kLogitTile || token >= args.x.count || expert >= experts) return;
  args.logits[token * experts + expert] =
      round_to(args.dtype, args.bias != nullptr ? own + args.bias[expert] : own);
}

__device__ float sigmoid(float x) {
  const float small = expf(-fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}

__device__ float sqrt_softplus(float x) {
  // Far below 0 the softplus underflows, though its root does not.
  return x < -20 ? expf(x / 2) : sqrtf(fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
}

// From here on a block is one warp, and works on one token's values in shared memory.
template <class Visit>
__device__ __forceinline__ void for_each(int count, Visit visit) {
#pragma unroll 1
  for (int i = lane(); i < count; i += kWarpSize) visit(i);
  __syncwarp();
}

__device__ void softmax(float* values, int count) {
  float largest = -INFINITY;
  for_each(count, [&](int i) { largest = fmaxf(largest, values[i]); });
  largest = largest_in_lanes<kWarpSize>(largest);
  float sum = 0;
  for_each(count, [&](int i) { sum += values[i] = expf(values[i] - largest); });
  sum = warp_sum(sum);
  for_each(count, [&](int i) { values[i] /= sum; });
}

constexpr uint32_t kTaken = 0;

// Keys are in the order of their values and above kTaken. NaN counts as -inf, and -0 as 0.
__device__ __forceinline__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(isnan(value) ? -INFINITY : value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float value_of(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

// Marks the largest key as taken, and returns its index. Ties go to the lower one.
__device__ int take_best(uint32_t* keys, int count) {
  uint32_t best = kTaken;
  int where = count;
  for_each(count, [&](int i) {
    if (keys[i] <= best) return;
    best = keys[i];
    where = i;
  });
  where = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? where : count);
  if (lane() == 0) keys[where] = kTaken;
  __syncwarp();
  return where;
}

__device__ void mask_weak_groups(const Router& router, uint32_t* keys, uint32_t* group_keys) {
  const int size = router.experts / router.n_group;
  for_each(router.n_group, [&](int group) {
    uint32_t first = kTaken;
    uint32_t second = kTaken;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = max(second, min(first, keys[i]));
      first = max(first, keys[i]);
    }
    group_keys[group] = router.group_top2 ? key_of(value_of(first) + value_of(second)) : first;
  });
  for (int i = 0; i < router.topk_group; ++i) take_best(group_keys, router.n_group);
  for_each(router.experts, [&](int i) {
    if (group_keys[i / size] != kTaken) keys[i] = key_of(router.mask_zero ? 0 : -INFINITY);
  });
}

__device__ void compute_scores(const ChooseExperts& args, int64_t token, float* scores) {
  const Router& router = args.router;
  for_each(ceil_div(router.experts, kVector), [&](int vector) {
    if (args.bias != nullptr) prefetch(args.bias + int64_t{vector} * kVector);
    const Floats logits = load_floats(args.logits, token, vector * kVector);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (vector * kVector + i < router.experts) scores[vector * kVector + i] = logits[i];
    }
  });
  if (router.score == Score::Softmax) softmax(scores, router.experts);
  for_each(router.experts, [&](int i) {
    float score = scores[i];
    if (router.score == Score::Sigmoid) score = sigmoid(score);
    if (router.score == Score::SqrtSoftplus) score = sqrt_softplus(score);
    score = round_to(router.score_dtype, score);
    scores[i] = router.zero_nonfinite && !isfinite(score) ? 0 : score;
  });
}

__device__ void choose_best(const ChooseExperts& args, const float* scores, uint32_t* keys, int32_t* ids) {
  const Router& router = args.router;
  for_each(router.experts, [&](int i) {
    keys[i] = key_of(scores[i] + (args.bias != nullptr ? round_to(router.bias_dtype, args.bias[i]) : 0));
  });
  if (router.n_group > 1) mask_weak_groups(router, keys, keys + router.experts);
  for (int slot = 0; slot < router.top_k; ++slot) {
    const int id = take_best(keys, router.experts);
    if (lane() == 0) ids[slot] = id;
  }
  __syncwarp();
}

__device__ void look_up_ids(const ChooseExperts& args, int64_t token, int32_t* ids) {
  const int64_t row = args.wide_input_ids ? static_cast<const int64_t*>(args.input_ids)[token]
                                          : static_cast<const int32_t*>(args.input_ids)[token];
  for_each(args.router.top_k, [&](int slot) {
    const int id = row >= 0 && row < args.vocabulary ? args.hash_table[row * args.router.top_k + slot] : -1;
    ids[slot] = id >= 0 && id < args.router.experts ? id : -1;
  });
}

// The softmax of a slot's logit among those that are near it and were not taken before it.
__device__ float sparse_mixer_weight(const Router& router, const float* logits, const int32_t* ids,
                                     int slot) {
  if (ids[slot] < 0) return 0;
  const float own = logits[ids[slot]];
  const auto rival = [&](int expert) {
    const float logit = logits[expert];
    bool counts = !((own - logit) / fmaxf(fabsf(logit), own) > 2 * router.eps);
    for (int other = 0; other < router.top_k; ++other) {
      if (ids[other] == expert && (logit > own || (logit == own && other < slot))) counts = false;
    }
    return counts ? logit : -INFINITY;
  };
  float largest = -INFINITY;
  for_each(router.experts, [&](int i) { largest = fmaxf(largest, rival(i)); });
  largest = largest_in_lanes<kWarpSize>(largest);
  float sum = 0;
  for_each(router.experts, [&](int i) { sum += expf(rival(i) - largest); });
  return expf(rival(ids[slot]) - largest) / warp_sum(sum);
}

// From the chosen scores to their weights, in place.
__device__ void weigh(const Router& router, float* weights) {
  if (router.post == Post::Softmax) softmax(weights, router.top_k);
  float sum = 0;
  for_each(router.top_k, [&](int slot) { sum += weights[slot]; });
  const float divisor = round_to(router.score_dtype, warp_sum(sum)) + router.eps;
  for_each(router.top_k, [&](int slot) {
    float weight = weights[slot];
    if (router.post == Post::Sigmoid) weight = sigmoid(weight);
    if (router.post == Post::Sum) weight /= divisor;
    weights[slot] = round_to(router.score_dtype, round_to(router.score_dtype, weight) * router.scale);
  });
}

__global__ void choose_experts(const __grid_constant__ ChooseExperts args) {
  extern __shared__ float scores[];
  const Router& router = args.router;
  float* weights = scores + router.experts;
  auto* ids = reinterpret_cast<int32_t*>(weights + router.top_k);
  auto* keys = reinterpret_cast<uint32_t*>(ids + router.top_k);  // of the experts, then of the groups
  const int64_t token = blockIdx.x;
  const int slots = router.top_k + router.n_shared;
  const auto write = [&](int slot, int id, float weight) {
    if (args.wide_ids) {
      static_cast<int64_t*>(args.ids)[token * slots + slot] = id;
    } else {
      static_cast<int32_t*>(args.ids)[token * slots + slot] = id;
    }
    args.weights[token * slots + slot] = round_to(router.weight_dtype, weight);
  };

  follow_previous_kernel();
  if (token >= router.valid_tokens) return for_each(slots, [&](int slot) { write(slot, -1, 0); });
  compute_scores(args, token, scores);
  if (args.hash_table != nullptr) {
    look_up_ids(args, token, ids);
  } else {
    choose_best(args, scores, keys, ids);
  }
  for_each(router.top_k, [&](int slot) { weights[slot] = ids[slot] >= 0 ? scores[ids[slot]] : 0; });
  for (int slot = 0; router.score == Score::SparseMixer && slot < router.top_k; ++slot) {
    const float weight = sparse_mixer_weight(router, scores, ids, slot);
    if (lane() == 0) weights[slot] = weight;
    __syncwarp();
  }
  weigh(router, weights);
  for_each(router.top_k, [&](int slot) {
    const int id = ids[slot];
    write(slot, id, weights[slot] * (args.expert_scales != nullptr && id >= 0 ? args.expert_scales[id] : 1));
  });
  for_each(router.n_shared,
           [&](int i) { write(router.top_k + i, router.experts + i, router.shared_weight); });
}

// A sum of about 106 bits (Knuth's two-sum).
struct WideSum {
  double high = 0;
  double low = 0;

  __device__ void add(double term) {
    const double sum = high + term;
    const double part = sum - high;
    low += (high - (sum - part)) + (term - part);
    high = sum;
  }

  // Through the odd one of the two nearest doubles, which keeps the second rounding from being a wrong tie.
  __device__ float rounded() const {
    if (!isfinite(high)) return high;
    const double down = __dadd_rd(high, low);
    return (__double_as_longlong(down) & 1) != 0 ? down : __dadd_ru(high, low);
  }
};

__device__ float rounded_sigmoid(float x) {
  if (!(fabsf(x) < 0x1p-14F)) return 1 / (1 + exp(-double{x}));
  // Here 1/2 + x/4 may lie halfway between two floats, and the cubic term, however small, decides.
  const double rise = 0.25 * x * (1 - fmax(double{x} * x / 12, 0x1p-50));
  return x > 0 ? __dadd_rd(0.5, rise) : __dadd_ru(0.5, rise);
}

__global__ void gate_shared_expert(const __grid_constant__ GateSharedExpert args) {
  follow_previous_kernel();
  WideSum sum;
  for (int column = lane() * kVector; column < args.x.columns; column += kWarpSize * kVector) {
    const Floats x = load_floats(args.x, blockIdx.x, column);
    const Floats gate = load_floats(args.gate, 0, column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum.add(double{x[i]} * gate[i]);
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const double low = __shfl_xor_sync(kAllLanes, sum.low, distance);
    sum.add(__shfl_xor_sync(kAllLanes, sum.high, distance));
    sum.low += low;
  }
  if (lane() == 0) args.weights[blockIdx.x] = rounded_sigmoid(sum.rounded());
}

}  // namespace

void launch(const ComputeLogits& args, const Stream& stream) {
  constexpr int kWarps = 4;
  const int64_t warps =
      ceil_div<int64_t>(args.x.count, kLogitTile) * ceil_div<int64_t>(args.weight.count, kLogitTile);
  launch_kernel(compute_logits, {ceil_div<int64_t>(warps, kWarps), kWarps * kWarpSize}, stream, args);
}

void launch(const ChooseExperts& args, const Stream& stream) {
  const Router& router = args.router;
  const size_t words = 2 * (router.experts + router.top_k) + router.n_group;
  launch_kernel(choose_experts, {args.logits.count, kWarpSize, 4 * words, true}, stream, args);
}

void launch(const GateSharedExpert& args, const Stream& stream) {
  launch_kernel(gate_shared_expert, {args.x.count, kWarpSize}, stream, args);
}

}  // namespace cuda_backend
