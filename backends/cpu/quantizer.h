#pragma once

#include "scheme.h"

namespace cpu_backend {

// Outputs for codes and scales; either may be null.
struct QuantizedOutputs {
  const DLTensor* codes = nullptr;
  const DLTensor* scales = nullptr;
  // The output row of each row, or -1 to leave it out. Empty: the same rows.
  std::span<const int64_t> rows;
  const DLTensor* row_scales = nullptr;
  Rows* group_scales = nullptr;  // by the given rows, for a caller that lays them out itself
};

// Quantizes activations, and leaves in their place what the codes stand for.
class Quantizer {
 public:
  // `static_scale` names the input that may hold one.
  Quantizer(const Call& call, const Storage& storage, const char* static_scale);

  bool active() const { return storage_.coverage != Coverage::Unscaled; }
  // The quantizer's name in profiles.
  const char* variant() const;

  // A dynamic per-tensor scale covers the rows, and values up to `other_amax`.
  void apply(Rows& rows, const QuantizedOutputs& outputs = {}, float other_amax = 0) const;

 private:
  float fp8_limit() const;
  float tensor_scale(float amax) const;
  // Each turns a group into the values of its codes, and returns its scale.
  float encode_group(std::span<float> group, float outer_scale) const;
  float encode_fp8(std::span<float> group, float outer_scale) const;

  Storage storage_;
  const DLTensor* static_scale_;
  bool powers_of_two_;  // are all that packed scales can hold
};

float largest_magnitude(std::span<const float> values);

}  // namespace cpu_backend
