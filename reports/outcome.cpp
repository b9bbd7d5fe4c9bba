#include "reports/outcome.h"

#include <array>

namespace moecheck {

std::string_view name_of(Status status) {
  constexpr std::array<std::string_view, 6> kNames{"pass",    "fail",        "crash",
                                                   "timeout", "unsupported", "skipped"};
  return kNames.at(static_cast<size_t>(status));
}

std::string_view name_of(Verdict verdict) {
  constexpr std::array<std::string_view, 5> kNames{"bit-exact", "lattice", "bounded", "valid-set",
                                                   "property"};
  return kNames.at(static_cast<size_t>(verdict));
}

}  // namespace moecheck
