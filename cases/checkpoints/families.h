// What each model family calls things, in its config.json and in its weight files. The families are data, in
// families.json and in a file of the user's. docs/checkpoints.md explains the rows.
#pragma once

#include <map>
#include <memory>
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
  bool per_layer = false;          // the file may give a list that has the same value for every layer
};

// How two or three tensors hold all experts, in files that have them.
enum class FusedLayout : uint8_t {
  Plain,             // [E,2I,H] and [E,H,I], gate first
  Transposed,        // [E,H,2I] and [E,I,H], gate first
  Interleaved,       // transposed, with gate and up alternating
  Either,            // plain or transposed, which the two shapes together always tell
  PlainInterleaved,  // plain, with gate and up alternating
  Flat,              // [E*I,H] for each of gate, up and down
};

struct Family {
  std::string needs;  // what the layer lacks for this family, which is then refused
  std::map<std::string, KeyRule, std::less<>> keys;

  // What no key can change.
  Router router;
  bool router_bias = false;
  Activation activation;
  WeightOn weight_on = WeightOn::Output;
  bool expert_biases = false;
  bool shared_gate = false;
  bool shared_unclamped = false;  // the shared expert lacks the routed experts' limit
  bool usually_fp4 = false;  // vLLM takes an FP8 checkpoint's experts for FP4, unless `expert_dtype` is there

  // A weight's name in the files is PREFIX LAYER_LIST.N.BLOCK.EXPERTS_MODULE.E.PROJECTION. A name under the
  // block that starts with "../" lies beside it.
  std::vector<std::string> prefixes;
  std::string layer_list;
  std::string block;  // empty: its parts lie directly in the layer
  std::string experts_module;
  std::string router_module;
  std::string selection_bias;  // under the block; empty: the router has none
  std::string expert_scale;    // under the block; empty: there is none
  // The tensor under the block with the gains of an RMS norm on the router's input. Empty if the router takes
  // x.
  std::string router_norm;
  std::vector<std::string> projections;    // gate, up, down
  std::vector<std::string> fused_tensors;  // gate with up or the two apart, and down, under the block
  FusedLayout fused = FusedLayout::Plain;
  std::string shared_module;
  std::vector<std::string> shared_projections;  // one name for gate and up: they are one linear, gate first
  std::vector<std::string> latent_modules;      // down, up, norm
  std::vector<std::string> unused_tensors;      // under the block, and without effect on a text token
  // What transformers calls the block and the shared expert after loading. By default, what the files do.
  std::string loaded_block;
  std::string loaded_shared_module;
  Json resaved;  // the members of a row that differ in files which transformers has saved; null: none
};

class Families {
 public:
  // The built-in ones, and over them those of the file that MOECHECK_FAMILIES names.
  static Families load();

  // `config` is the language model's part of a config.json, and `model_type` is empty if there is none.
  // Refuses an unknown `model_type`, and lists the known ones. It suggests none, since families with similar
  // names have different layers.
  std::shared_ptr<const Family> find(std::string_view model_type, const Json& config) const;

 private:
  struct Entry {
    std::string model_type;
    Json::object_t when;                  // keys that a configuration must have, with their values
    std::vector<std::string> when_given;  // keys that it must have, with any value
    std::shared_ptr<const Family> family;

    bool is_unconditional() const { return when.empty() && when_given.empty(); }
    bool fits(const Json& config) const;
  };

  explicit Families(const Json& rows);  // the first row has what the others do not say
  void add_rows(const Json::array_t& rows);
  void add_row(const std::string& model_type, const Json& row);
  const Family* unconditional(std::string_view model_type) const;

  Family common_;
  std::vector<Entry> entries_;  // the last that fits is taken
};

}  // namespace moecheck
