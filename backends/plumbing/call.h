// The parameters and tensors of one call of the ABI.
#pragma once

#include <moecheck/backend.h>

#include <string>
#include <string_view>

#include "errors.h"

namespace plumbing {

// An axis longer than 2^kAxisBits is refused.
template <int kAxisBits>
class BasicCall {
 public:
  explicit BasicCall(const moecheck_call* abi) : abi_(abi) {}

  const moecheck_call& abi() const { return *abi_; }
  std::string_view op() const { return text("op", "moe_layer"); }
  std::string_view tactic() const { return abi_->tactic != nullptr ? abi_->tactic : ""; }
  GPU(Stream_t) stream() const { return static_cast<GPU(Stream_t)>(abi_->stream); }
  bool wants_marks() const { return abi_->mark != nullptr; }
  void mark(const char* stage) const { moecheck_mark(abi_, stage); }

  bool has_param(const std::string& key) const { return moecheck_find_param(abi_, key.c_str()) != nullptr; }
  std::string_view text(const std::string& key, const char* fallback = "") const {
    return moecheck_text(abi_, key.c_str(), fallback);
  }
  int64_t integer(const std::string& key, int64_t fallback) const {
    return moecheck_int(abi_, key.c_str(), fallback);
  }
  float real(const std::string& key, float fallback) const {
    return static_cast<float>(moecheck_real(abi_, key.c_str(), fallback));
  }
  bool flag(const std::string& key, bool fallback = false) const {
    return integer(key, fallback ? 1 : 0) != 0;
  }

  // Of the inputs, weights included.
  bool has(const std::string& input) const { return moecheck_input(abi_, input.c_str()) != nullptr; }
  bool wants(const std::string& output) const { return moecheck_output(abi_, output.c_str()) != nullptr; }

  const DLTensor& tensor(const std::string& input) const {
    const DLTensor* found = moecheck_input(abi_, input.c_str());
    if (found == nullptr) throw std::invalid_argument("the tensor '" + input + "' is missing");
    return *found;
  }

  // The size of an input's axis, counted from the end if negative.
  int size(const std::string& input, int axis) const {
    const DLTensor& found = tensor(input);
    const int index = axis < 0 ? found.ndim + axis : axis;
    if (index < 0 || index >= found.ndim) throw std::invalid_argument("'" + input + "' has too few axes");
    if (found.shape[index] > kLongestAxis)
      throw Unsupported("'" + input + "' has an axis longer than 2^" + std::to_string(kAxisBits));
    return static_cast<int>(found.shape[index]);
  }

  // Null if the tensor is absent, and in accept().
  template <class T>
  const T* input(const std::string& name) const {
    return data<T>(moecheck_input(abi_, name.c_str()));
  }
  template <class T>
  T* output(const std::string& name) const {
    return data<T>(moecheck_output(abi_, name.c_str()));
  }

 protected:
  static constexpr int64_t kLongestAxis = int64_t{1} << kAxisBits;

  // The one of the three that stands for the input's type. Any other type is refused.
  template <class T>
  T by_float_type(const std::string& input, T bf16, T fp16, T f32) const {
    const DLDataType type = tensor(input).dtype;
    if (type.code == kDLBfloat && type.bits == 16) return bf16;
    require(type.code == kDLFloat && (type.bits == 16 || type.bits == 32),
            "'" + input + "' must be bf16, fp16 or float32");
    return type.bits == 16 ? fp16 : f32;
  }

 private:
  template <class T>
  static T* data(const DLTensor* tensor) {
    return tensor != nullptr ? static_cast<T*>(tensor->data) : nullptr;
  }

  const moecheck_call* abi_;
};

}  // namespace plumbing
