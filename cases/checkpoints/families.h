// What each model family calls things, in its config.json and in its weight files. The families are data, in
// families.json. A row there has the members of Family, and takes those that it lacks from the row that its
// "like" names, or else from the first row.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cases/files/json.h"
#include "reference/ops/problem.h"

namespace moecheck {

// What a family does with a key of its config.json.
struct KeyRule {
  enum class Use : uint8_t {
    Required,   // "required"
    Defaulted,  // {"default": VALUE}; null: the key is optional
    Fixed,      // {"only": [VALUE, ...]}: the family's code has the first, and the others mean the same
    Ignored,    // "ignored": it leaves the layer's arithmetic alone
  };
  Use use = Use::Required;
  Json value;
  std::vector<std::string> names;  // in the file; by default, the key's own
};

// How two tensors hold all experts, in files that have them.
enum class FusedLayout : uint8_t {
  Plain,        // [E,2I,H] and [E,H,I], gate first
  Transposed,   // [E,H,2I] and [E,I,H], gate first
  Interleaved,  // transposed, with gate and up alternating
  Either,       // plain or transposed, which the two shapes together always tell
};

struct Family {
  std::vector<std::string> model_types;
  std::map<std::string, KeyRule, std::less<>> keys;

  // What no key can change.
  Router router;
  bool router_bias = false;
  Activation activation;
  WeightOn weight_on = WeightOn::Output;
  bool expert_biases = false;
  bool shared_gate = false;
  bool usually_fp4 = false;  // vLLM takes an FP8 checkpoint's experts for FP4, unless `expert_dtype` is there

  // In the weight files: PREFIXlayers.N.BLOCK.experts.E.PROJECTION
  std::vector<std::string> prefixes;
  std::string block;
  std::string router_module;
  std::string selection_bias;              // under the block; empty: the router has none
  std::vector<std::string> projections;    // gate, up, down
  std::vector<std::string> fused_tensors;  // gate with up, and down, under the block
  FusedLayout fused = FusedLayout::Plain;
  std::string shared_module;
  std::vector<std::string> shared_projections;
  std::vector<std::string> unused_tensors;  // under the block, and without effect on a text token
  // What transformers calls the block and the shared expert after loading. By default, what the files do.
  std::string loaded_block;
  std::string loaded_shared_module;
};

// Refuses an unknown `model_type`, and lists the known ones. It suggests none, since families with similar
// names have different layers.
const Family& find_family(std::string_view model_type);

}  // namespace moecheck
