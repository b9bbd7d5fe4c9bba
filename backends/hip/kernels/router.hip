#include "kernels/octet.h"
#include "kernels/router.h"

namespace hip_backend {

// A job is 4 tokens by 16 experts, with 16 threads on each expert.
inline constexpr int kLogitTokens = 4;
inline constexpr int kLogitTeam = 16;
inline constexpr int kLogitExperts = ComputeLogits::kThreads / kLogitTeam;

DEVICE void run_job(const ComputeLogits& kernel, int64_t job) {
  const int64_t experts = kernel.weight.count;
  const int64_t first_token = job / ceil_div(experts, kLogitExperts) * kLogitTokens;
  const int64_t expert = job % ceil_div(experts, kLogitExperts) * kLogitExperts + thread_index() / kLogitTeam;
  const int member = thread_index() % kLogitTeam;
  float sums[kLogitTokens] = {};
  for (int column = member * kOctet; expert < experts && column < kernel.x.columns;
       column += kLogitTeam * kOctet) {
    const Octet weights = load_octet(kernel.weight, expert, column);
#pragma unroll
    for (int t = 0; t < kLogitTokens; ++t) {
      const Octet x = load_octet(kernel.x, smaller(first_token + t, kernel.x.count - 1), column);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) sums[t] = fmaf(x.value[i], weights.value[i], sums[t]);
    }
  }
#pragma unroll
  for (int t = 0; t < kLogitTokens; ++t) {
    const float sum = reduce<kLogitTeam>(sums[t], Add{});
    if (member != 0 || expert >= experts || first_token + t >= kernel.x.count) continue;
    kernel.logits[(first_token + t) * experts + expert] =
        round_to(kernel.rounding, kernel.bias != nullptr ? sum + kernel.bias[expert] : sum);
  }
}

// Values in shared memory. Between two barriers, a thread writes only those of its own stride.
class TokenRouter {
 public:
  DEVICE TokenRouter(const ChooseExperts& kernel, int64_t token)
      : kernel_(kernel),
        rules_(kernel.rules),
        token_(token),
        experts_(kernel.logits.columns),
        scores_(reinterpret_cast<float*>(shared_memory<uint64_t>() + kThreads)),
        choices_(scores_ + experts_),
        groups_(choices_ + experts_),
        weights_(groups_ + rules_.groups),
        first_slot_(token * (rules_.top_k + rules_.appended)) {}

  DEVICE void run() const {
    const bool padding = token_ >= rules_.valid_tokens;
    if (!padding) {
      compute_scores();
      if (kernel_.hash.table != nullptr) {
        look_up_experts();
      } else {
        choose_experts();
      }
      normalize();
    }
    for (int slot = thread_index(); slot < rules_.top_k + rules_.appended; slot += kThreads) {
      const bool appended = slot >= rules_.top_k;
      if (padding || appended)
        kernel_.ids[first_slot_ + slot] = padding ? -1 : experts_ + slot - rules_.top_k;
      kernel_.weights[first_slot_ + slot] =
          padding ? 0 : round_to(rules_.weight_type, appended ? rules_.appended_weight : weights_[slot]);
    }
  }

 private:
  static constexpr int kThreads = ChooseExperts::kThreads;
  static constexpr uint64_t kAboveAll = ~uint64_t{0};

  DEVICE static float minus_infinity() { return -as<float>(kInfinityBits); }
  DEVICE static float comparable(float value) { return is_nan(value) ? minus_infinity() : value + 0.0F; }

  // Ranks are in the order of their values, and of equal values the lower index is ahead.
  DEVICE static uint64_t rank_of(float value, int index) {
    const auto bits = as<uint32_t>(comparable(value));
    return uint64_t{bits ^ (bits >> 31 != 0 ? 0xFFFFFFFF : 0x80000000)} << 32 | ~static_cast<uint32_t>(index);
  }
  DEVICE static int index_of(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

  DEVICE static uint64_t next_rank(const float* values, int count, uint64_t below) {
    uint64_t best = 0;
    for (int i = thread_index(); i < count; i += kThreads) {
      const uint64_t rank = rank_of(values[i], i);
      if (rank < below) best = larger(best, rank);
    }
    return reduce<kThreads>(best, KeepLarger{});
  }

  DEVICE static float logistic(float x) { return x < 0 ? expf(x) / (1 + expf(x)) : 1 / (1 + expf(-x)); }

  DEVICE static float root_of_softplus(float x) {
    // Down here softplus is exp, which underflows before its root does.
    if (x < -20) return expf(x / 2);
    return sqrtf(x > 0 ? x + log1pf(expf(-x)) : log1pf(expf(x)));
  }

  DEVICE static float sum_of(const float* values, int count) {
    float sum = 0;
    for (int i = thread_index(); i < count; i += kThreads) sum += values[i];
    return reduce<kThreads>(sum, Add{});
  }

  DEVICE static void apply_softmax(float* values, int count) {
    float peak = minus_infinity();
    for (int i = thread_index(); i < count; i += kThreads) peak = larger(peak, values[i]);
    peak = reduce<kThreads>(peak, KeepLarger{});
    for (int i = thread_index(); i < count; i += kThreads) values[i] = expf(values[i] - peak);
    const float sum = sum_of(values, count);
    for (int i = thread_index(); i < count; i += kThreads) values[i] /= sum;
  }

  DEVICE void compute_scores() const {
    for (int i = thread_index(); i < experts_; i += kThreads)
      scores_[i] = load_value(kernel_.logits, token_, i);
    if (rules_.score == Score::Softmax) apply_softmax(scores_, experts_);
    for (int i = thread_index(); i < experts_; i += kThreads) {
      float score = scores_[i];
      if (rules_.score == Score::Sigmoid) score = logistic(score);
      if (rules_.score == Score::SqrtSoftplus) score = root_of_softplus(score);
      score = round_to(rules_.score_type, score);
      if (rules_.zero_nonfinite && !is_finite(score)) score = 0;
      scores_[i] = score;
      choices_[i] = kernel_.bias != nullptr ? score + round_to(rules_.bias_type, kernel_.bias[i]) : score;
    }
    __syncthreads();
  }

  DEVICE void mask_weak_groups() const {
    const int size = experts_ / rules_.groups;
    for (int group = thread_index(); group < rules_.groups; group += kThreads) {
      float best = minus_infinity();
      float second = minus_infinity();
      for (int i = group * size; i < (group + 1) * size; ++i) {
        second = larger(second, smaller(best, comparable(choices_[i])));
        best = larger(best, comparable(choices_[i]));
      }
      groups_[group] = rules_.group_top2 ? best + second : best;
    }
    __syncthreads();
    uint64_t last_kept = kAboveAll;
    for (int i = 0; i < rules_.kept_groups; ++i) last_kept = next_rank(groups_, rules_.groups, last_kept);
    for (int i = thread_index(); i < experts_; i += kThreads) {
      if (rank_of(groups_[i / size], i / size) < last_kept)
        choices_[i] = rules_.mask_zero ? 0 : minus_infinity();
    }
  }

  DEVICE void take(int slot, int id) const {
    kernel_.ids[first_slot_ + slot] = id;
    weights_[slot] = id >= 0 ? scores_[id] : 0;
  }

  DEVICE void choose_experts() const {
    if (rules_.groups > 1) mask_weak_groups();
    uint64_t rank = kAboveAll;
    for (int slot = 0; slot < rules_.top_k; ++slot) {
      rank = next_rank(choices_, experts_, rank);
      if (slot % kThreads == thread_index()) take(slot, index_of(rank));
    }
  }

  DEVICE void look_up_experts() const {
    const HashRouting& hash = kernel_.hash;
    const int64_t word = hash.wide_ids ? static_cast<const int64_t*>(hash.token_ids)[token_]
                                       : static_cast<const int32_t*>(hash.token_ids)[token_];
    for (int slot = thread_index(); slot < rules_.top_k; slot += kThreads) {
      const int id = word >= 0 && word < hash.vocabulary ? hash.table[word * rules_.top_k + slot] : -1;
      take(slot, id >= 0 && id < experts_ ? id : -1);
    }
  }

  DEVICE void normalize() const {
    const Element type = rules_.score_type;
    if (rules_.normalization == Normalization::Softmax) apply_softmax(weights_, rules_.top_k);
    const float divisor = rules_.normalization == Normalization::Sum
                              ? round_to(type, sum_of(weights_, rules_.top_k)) + rules_.eps
                              : 1;
    for (int slot = thread_index(); slot < rules_.top_k; slot += kThreads) {
      const float weight = rules_.normalization == Normalization::Sigmoid ? logistic(weights_[slot])
                                                                          : weights_[slot] / divisor;
      weights_[slot] = round_to(type, round_to(type, weight) * rules_.scale);
    }
  }

  const ChooseExperts& kernel_;
  const RouterRules& rules_;
  const int64_t token_;
  const int experts_;
  float* const scores_;
  float* const choices_;
  float* const groups_;
  float* const weights_;
  const int64_t first_slot_;
};

DEVICE void run_job(const ChooseExperts& kernel, int64_t token) { TokenRouter(kernel, token).run(); }

// A number of about 106 bits, as a double and what that leaves out.
struct LongSum {
  double head;
  double tail;

  // Knuth's two-sum.
  DEVICE LongSum operator+(const LongSum& other) const {
    const double sum = head + other.head;
    const double taken = sum - head;
    return {sum, (head - (sum - taken)) + (other.head - taken) + (tail + other.tail)};
  }

  // An inexact double gets an odd last bit first, so that it cannot pass for a tie between two floats.
  DEVICE float to_float() const {
    if (!is_finite(static_cast<float>(head))) return static_cast<float>(head);
    const LongSum split = LongSum{head, 0} + LongSum{tail, 0};
    auto bits = as<int64_t>(split.head);
    if (split.tail != 0 && bits % 2 == 0) bits += (split.tail < 0) == (split.head < 0) ? 1 : -1;
    return static_cast<float>(as<double>(bits));
  }
};

DEVICE float correct_sigmoid(float x) {
  const double wide = x;
  // Near 0 the first two terms of the series may tie, and a double would lose the third, which decides.
  if (as<float>(magnitude_bits(x)) < 0x1p-14F)
    return (LongSum{0.5, 0} + LongSum{wide / 4, -wide * wide * wide / 48}).to_float();
  return static_cast<float>(1 / (1 + exp(-wide)));
}

DEVICE void run_job(const GateSharedExpert& kernel, int64_t token) {
  LongSum sum{0, 0};
  for (int column = thread_index(); column < kernel.x.columns; column += GateSharedExpert::kThreads)
    sum = sum + LongSum{double{load_value(kernel.x, token, column)} * load_value(kernel.gate, 0, column), 0};
  sum = reduce<GateSharedExpert::kThreads>(sum, Add{});
  if (thread_index() == 0) kernel.out[token] = correct_sigmoid(sum.to_float());
}

void launch(const ComputeLogits& kernel, hipStream_t stream) {
  launch_jobs(kernel, ceil_div(kernel.x.count, kLogitTokens) * ceil_div(kernel.weight.count, kLogitExperts),
              ComputeLogits::kThreads * sizeof(float), stream);
}

void launch(const ChooseExperts& kernel, hipStream_t stream) {
  launch_jobs(kernel, kernel.logits.count, kernel.shared_bytes(), stream);
}

void launch(const GateSharedExpert& kernel, hipStream_t stream) {
  launch_jobs(kernel, kernel.x.count, GateSharedExpert::kThreads * sizeof(LongSum), stream);
}

}  // namespace hip_backend
