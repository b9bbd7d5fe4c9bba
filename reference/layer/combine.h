// The sum over one token's routes.
#pragma once

#include <span>

#include "reference/layer/places.h"
#include "reference/layer/profile.h"

namespace moecheck {

// One route adds weight * values. The weight is 1 unless the sum itself takes that product.
struct Term {
  std::span<const float> values;
  float weight = 1;
  int64_t expert = 0;
  int64_t slot = 0;
  int64_t rank = kNoRank;
};

// `routes` are in slot order, and `shared` is a separate shared expert, or null. The result is rounded to
// `dtype` if the profile rounds "out".
void combine(const Profile& profile, const Format& dtype, std::span<const Term> routes, const Term* shared,
             std::span<float> out);

// The exact sum of `terms`, rounded once to `format`.
float exact_sum(std::span<const double> terms, const Format& format);

}  // namespace moecheck
