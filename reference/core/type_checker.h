#pragma once

#include <string>
#include <vector>

#include "reference/core/tensor.h"

namespace moecheck {

// Ticks off a set of tensors against what an op takes. Every failed check throws InputError.
class TypeChecker {
 public:
  // `subject` goes before a tensor's name in messages.
  TypeChecker(TensorTypes given, std::string subject)
      : given_(std::move(given)), subject_(std::move(subject)) {}

  void require(const std::string& name, const std::vector<TensorType>& allowed);
  void allow(const std::string& name, const std::vector<TensorType>& allowed);
  void allow_any_type(const std::string& name) { named_.push_back(name); }
  // Refuses any tensor that was not named, since ignoring one would silently change the case.
  void finish() const;

 private:
  TensorTypes given_;
  std::string subject_;
  std::vector<std::string> named_;
};

std::vector<TensorType> any_float(const Shape& shape);

}  // namespace moecheck
