// One call of the ABI, in the kernels' terms.
#pragma once

#include <initializer_list>

#include "../plumbing/call.h"
#include "errors.h"
#include "kernels/types.h"

namespace cuda_backend {

// The longest axis leaves room to round any size up to whole tiles in an int.
class Call : public plumbing::BasicCall<28> {
 public:
  using BasicCall::BasicCall;

  // The position of the value among `names`. Others are refused.
  size_t choice(const std::string& key, const char* fallback,
                std::initializer_list<std::string_view> names) const;
  Dtype dtype(const std::string& key, const char* fallback) const;

  // Of all axes but the last.
  int row_count(const std::string& input) const;
  // Rows of bf16, fp16 or float32, counted through all axes but the last.
  Rows rows(const std::string& input) const;
};

}  // namespace cuda_backend
