#pragma once

#include <memory>
#include <string>
#include <vector>

#include "harness/backend/regions.h"
#include "reference/ops/problem.h"

namespace moecheck {

// A case's weights in one layout, in a sealed memory file.
struct SharedWeights {
  std::string weights_id;
  std::string layout;
  std::vector<Region> regions;
  Descriptor file;
  std::shared_ptr<const ExpertStore> experts;  // reads the file; null for ops without experts
};

inline constexpr std::string_view kCanonical = "canonical";

// Only a layer's weights have layouts; the op `layout` starts from canonical ones.
std::string layout_for(const Problem& problem, const std::string& backend_layout);
// Refuses what the layout cannot take.
Problem in_layout(const Problem& canonical, const std::string& layout);

// All weights as a backend gets them, experts stacked.
TensorTypes weight_types(const Problem& problem);

// Makes every expert.
SharedWeights share_weights(const Problem& arranged);

}  // namespace moecheck
