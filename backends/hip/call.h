// The parameters and tensors of one call.
#pragma once

#include <moecheck/backend.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "kernels/types.h"

namespace hip_backend {

class Call {
 public:
  explicit Call(const moecheck_call* abi) : abi_(abi) {}

  const moecheck_call& abi() const { return *abi_; }
  std::string op() const { return text("op", "moe_layer"); }

  std::string text(const std::string& key, const std::string& fallback = "") const {
    return moecheck_text(abi_, key.c_str(), fallback.c_str());
  }
  int64_t integer(const std::string& key, int64_t fallback) const {
    return moecheck_int(abi_, key.c_str(), fallback);
  }
  bool flag(const std::string& key, bool fallback = false) const {
    return integer(key, fallback ? 1 : 0) != 0;
  }
  float real(const std::string& key, float fallback) const {
    return static_cast<float>(moecheck_real(abi_, key.c_str(), fallback));
  }

  // The first option is the default.
  template <class T>
  T option(const std::string& key, std::initializer_list<std::pair<const char*, T>> options) const {
    const std::string name = text(key, options.begin()->first);
    for (const auto& [known, value] : options) {
      if (name == known) return value;
    }
    throw Unsupported(key + " " + name + " is not implemented");
  }

  // Of the inputs, weights included.
  bool has(const std::string& name) const { return moecheck_input(abi_, name.c_str()) != nullptr; }
  const DLTensor& tensor(const std::string& name) const;
  // A negative axis counts from the end.
  int size(const std::string& name, int axis) const;
  Rows rows(const std::string& name) const;

  bool wants(const std::string& name) const { return moecheck_output(abi_, name.c_str()) != nullptr; }

  // Null if the tensor is absent, and in accept().
  template <class T>
  const T* input(const std::string& name) const {
    return has(name) ? static_cast<const T*>(tensor(name).data) : nullptr;
  }
  template <class T>
  T* output(const std::string& name) const {
    const DLTensor* found = moecheck_output(abi_, name.c_str());
    return found != nullptr ? static_cast<T*>(found->data) : nullptr;
  }

 private:
  const moecheck_call* abi_;
};

int64_t element_count(const DLTensor& tensor);
inline size_t byte_count(const DLTensor& tensor) { return element_count(tensor) * (tensor.dtype.bits / 8); }

}  // namespace hip_backend
