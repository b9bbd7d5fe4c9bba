#pragma once

#include <string>

#include "reference/formats/scheme.h"

namespace moecheck {

// As results and --scheme name it, such as "fp8_block_fnuz".
inline std::string scheme_label(const Scheme& scheme) {
  return std::string(scheme.name) + (scheme.fnuz ? "_fnuz" : "");
}

}  // namespace moecheck
