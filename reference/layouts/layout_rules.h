// The named weight layouts, as chains of index maps over one expert's tensors.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "reference/formats/scheme.h"
#include "reference/layouts/index_map.h"

namespace moecheck::layouts {

// The maps of one projection's tensors. Each is a matrix whose rows follow the weight's: a bias is one
// column.
struct ProjectionMaps {
  IndexMap codes;
  std::optional<IndexMap> scales;  // also serves zero points; absent when there is one for the whole tensor
  IndexMap bias;
  bool halves = false;  // gate rows, then up rows
};

struct ExpertMaps {
  Quantization quantization;
  int64_t hidden = 0;  // as padded so far
  int64_t intermediate = 0;
  int64_t experts = 0;
  ProjectionMaps w13;
  ProjectionMaps w2;
};

ExpertMaps canonical_maps(const Quantization& quantization, int64_t hidden, int64_t intermediate, bool gated,
                          int64_t experts);

// What a layout does for some schemes.
struct LayoutRule {
  std::string_view schemes;  // with commas; empty for all
  int64_t hidden_multiple;
  int64_t intermediate_multiple;
  void (*extend)(ExpertMaps& maps);
};

struct NamedLayout {
  std::string_view name;
  std::string_view description;
  std::vector<LayoutRule> rules;
  bool keeps_order = false;  // the result is still canonical, so another layout may follow
};

const std::vector<NamedLayout>& named_layouts();

}  // namespace moecheck::layouts
