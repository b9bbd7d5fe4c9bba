#include "reference/core/type_checker.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {

void TypeChecker::require(const std::string& name, const std::vector<TensorType>& allowed) {
  if (!given_.contains(name))
    refuse("{} '{}' is missing; it must be {}", subject_, name, to_string(allowed.at(0)));
  allow(name, allowed);
}

void TypeChecker::allow(const std::string& name, const std::vector<TensorType>& allowed) {
  named_.push_back(name);
  const auto found = given_.find(name);
  if (found == given_.end() || std::ranges::find(allowed, found->second) != allowed.end()) return;
  std::vector<std::string> choices;
  choices.reserve(allowed.size());
  for (const TensorType& type : allowed) choices.push_back(to_string(type));
  refuse("{} '{}' is {}, but must be {}", subject_, name, to_string(found->second), join(choices, " or "));
}

void TypeChecker::finish() const {
  for (const auto& [name, type] : given_) {
    if (std::ranges::find(named_, name) == named_.end())
      refuse_unknown("tensor for this case:", name, named_);
  }
}

std::vector<TensorType> any_float(const Shape& shape) {
  return {{DType::F32, shape}, {DType::BF16, shape}, {DType::F16, shape}};
}

}  // namespace moecheck
