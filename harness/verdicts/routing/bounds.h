// Where each quantity of a legal fp32 router can lie. Every step is monotonic, so it maps ends to ends.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "reference/routing/router.h"

namespace moecheck::valid_set {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Range {
  double low = 0;
  double high = 0;

  // The range from -inf to inf stands for an undefined value, such as 0/0, and holds NaN too.
  bool undefined() const { return low == -kInfinity && high == kInfinity; }
  bool holds(double value) const { return undefined() || (low <= value && value <= high); }
};
using Ranges = std::vector<Range>;

// One token under one legal treatment of its logits: kept in fp32, or rounded to a 16-bit type.
struct Reading {
  Ranges logits;
  Ranges scores;
  Ranges choices;  // scores plus bias
};

class RouterBounds {
 public:
  RouterBounds(const Problem& problem, const Router& router);

  // The result is empty when the token's logits are not finite, and the router does not say what then
  // happens.
  std::vector<Reading> readings(int64_t token) const;
  // The weights of these experts, before any optional rounding.
  Ranges weights(const Reading& reading, std::span<const int64_t> ids) const;
  // Whether that expert's `weight` lies in `range`, or is a legal rounding of something that does.
  bool allows_weight(Range range, int64_t id, float weight) const;

  const Tensor& logits() const { return logits_; }  // the reference's

 private:
  Ranges logit_ranges(int64_t token, const Format& format) const;
  Ranges score_ranges(const Ranges& logits) const;

  Router router_;
  Tensor logits_;
  Tensor unrounded_logits_;
  std::vector<float> bias_;
  std::vector<float> expert_scales_;
  std::vector<const Format*> logit_formats_;
  std::vector<const Format*> weight_formats_;

  // The inner size of the router GEMM, if there is one.
  int64_t hidden_ = 0;
  std::vector<double> token_norms_;
  std::vector<double> expert_norms_;
  std::vector<float> linear_bias_;
};

// Whether some values within `choices` make the router pick exactly the distinct `ids`.
bool is_valid_set(const Router& router, const Ranges& choices, std::span<const int64_t> ids);

// Returns every valid set of experts, each in ascending order, or none if they are too many to list.
std::vector<std::vector<int64_t>> valid_sets(const Router& router, const Ranges& choices);

}  // namespace moecheck::valid_set
