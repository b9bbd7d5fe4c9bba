// One call of the ABI, in the kernels' terms.
#pragma once

#include <initializer_list>
#include <utility>

#include "../plumbing/call.h"
#include "kernels/types.h"

namespace hip_backend {

// Kernels count a row's bits in an int, which limits an axis.
class Call : public plumbing::BasicCall<26> {
 public:
  using BasicCall::BasicCall;

  // The first option is the default.
  template <class T>
  T option(const std::string& key, std::initializer_list<std::pair<const char*, T>> options) const {
    const std::string name(text(key, options.begin()->first));
    for (const auto& [known, value] : options) {
      if (name == known) return value;
    }
    throw Unsupported(key + " " + name + " is not implemented");
  }

  Rows rows(const std::string& name) const;
};

int64_t element_count(const DLTensor& tensor);
inline size_t byte_count(const DLTensor& tensor) { return element_count(tensor) * (tensor.dtype.bits / 8); }

}  // namespace hip_backend
