// The names under which a quantization's lists may speak of an expert's linear. A config.json does not say
// which of them its producer saw, so a pattern is tried on all.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cases/checkpoints/families.h"

namespace moecheck {

struct Spellings {
  std::vector<std::string> linears;  // "model.layers.3.mlp.experts.7.up_proj"
  std::vector<std::string> fused;    // "model.layers.3.mlp.experts.gate_up_proj"
  std::vector<std::string> parents;  // "model.layers.3.mlp.experts"
};

struct LinearNames {
  bool routed = true;
  std::string_view block;  // the MoE block's own name in the weight files
  Spellings stored;        // as the weight files have it
  Spellings renamed;       // as frameworks have it after loading, where that differs
};

struct LinearPlace {
  int64_t layer = 0;
  std::optional<int64_t> expert;  // none: the shared expert
  size_t projection = 0;          // gate, up or down
};

// "layers.3.mlp.", with its final dot.
std::string block_name(const Family& family, std::string_view block, int64_t layer);
// The whole name of a family's `part` of that block, which may lie beside it.
std::string part_of_block(std::string_view block, std::string_view part);

// `wrapped`: the language model is part of a larger one, which adds to the front of its names.
LinearNames linear_names(const Family& family, bool wrapped, const LinearPlace& place);

}  // namespace moecheck
