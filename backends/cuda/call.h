// One call of the ABI, in the kernels' terms.
#pragma once

#include <moecheck/backend.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "kernels/types.h"

namespace cuda_backend {

class Call {
 public:
  explicit Call(const moecheck_call* call) : call_(call) {}

  std::string_view op() const { return text("op", "moe_layer"); }
  std::string_view tactic() const { return call_->tactic != nullptr ? call_->tactic : ""; }
  cudaStream_t stream() const { return static_cast<cudaStream_t>(call_->stream); }
  bool wants_marks() const { return call_->mark != nullptr; }
  void mark(const char* stage) const { moecheck_mark(call_, stage); }

  bool has_param(const std::string& key) const { return moecheck_find_param(call_, key.c_str()) != nullptr; }
  std::string_view text(const std::string& key, const char* fallback) const;
  int64_t integer(const std::string& key, int64_t fallback) const;
  float real(const std::string& key, float fallback) const;
  bool flag(const std::string& key, bool fallback) const { return integer(key, fallback ? 1 : 0) != 0; }
  // The position of the value among `names`. Others are refused.
  size_t choice(const std::string& key, const char* fallback,
                std::initializer_list<std::string_view> names) const;
  Dtype dtype(const std::string& key, const char* fallback) const;

  bool has(const std::string& input) const { return moecheck_input(call_, input.c_str()) != nullptr; }
  bool wants(const std::string& output) const { return moecheck_output(call_, output.c_str()) != nullptr; }
  const DLTensor& tensor(const std::string& input) const;
  // The size of an input's axis, counted from the end if negative.
  int size(const std::string& input, int axis) const;
  // Of all axes but the last.
  int row_count(const std::string& input) const;
  // Rows of bf16, fp16 or float32, counted through all axes but the last.
  Rows rows(const std::string& input) const;

  // Null if the tensor is absent, and in accept().
  template <class T>
  const T* input(const std::string& name) const {
    return data<T>(moecheck_input(call_, name.c_str()));
  }
  template <class T>
  T* output(const std::string& name) const {
    return data<T>(moecheck_output(call_, name.c_str()));
  }

 private:
  template <class T>
  static T* data(const DLTensor* tensor) {
    return tensor != nullptr ? static_cast<T*>(tensor->data) : nullptr;
  }

  const moecheck_call* call_;
};

}  // namespace cuda_backend
