// The routers of known libraries and models.
#pragma once

#include <span>
#include <string_view>

#include "reference/routing/router.h"

namespace moecheck {

struct NamedRouter {
  std::string_view name;
  std::string_view description;
  // top_k, the groups and the scale are those of the best-known model that uses it, for a case to override.
  Router router;
  bool bias = false;         // takes "bias"
  bool router_bias = false;  // its GEMM takes "router_bias"
  bool hash = false;         // takes "tid2eid" and "input_ids"
};

std::span<const NamedRouter> named_routers();
const NamedRouter& find_router(std::string_view name);

}  // namespace moecheck
