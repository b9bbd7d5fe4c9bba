#include "cases/checkpoints/moe_layers.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

enum class LayerKind : uint8_t { Dense, Sparse, Hashed };

std::vector<int64_t> number_list(const ConfigKeys& keys, std::string_view key) {
  const std::string& name = keys.name(key);
  std::vector<int64_t> numbers;
  Json list = keys.json(key);
  if (const auto* text = as<std::string>(list)) list = parse_json("[" + *text + "]", name);  // "3,4,5"
  for (const Json& item : items(list, name))
    numbers.push_back(params_from_json(Json::object({{name, item}})).integer(name));
  return numbers;
}

LayerKind kind_named(const Json& type, const std::string& key) {
  struct Named {
    std::string_view name;
    LayerKind kind = LayerKind::Dense;
  };
  constexpr auto kKinds = std::to_array<Named>({{"sparse", LayerKind::Sparse},
                                                {"moe", LayerKind::Sparse},
                                                {"hash_moe", LayerKind::Hashed},
                                                {"dense"},
                                                {"mlp"},
                                                {"mamba"},
                                                {"attention"},
                                                {"linear_attention"},
                                                {"full_attention"}});
  const auto* name = as<std::string>(type);
  return find_by_name(kKinds, printable(name != nullptr ? *name : to_json_text(type)), "entry of " + key)
      .kind;
}

// From a key that has an entry for each layer. Empty if the configuration has none.
std::vector<LayerKind> listed_kinds(const ConfigKeys& keys) {
  std::vector<LayerKind> kinds;
  const std::string& types = keys.name("mlp_layer_types");
  for (const Json& type : items(keys.json("mlp_layer_types"), types))
    kinds.push_back(kind_named(type, types));
  if (!kinds.empty()) return kinds;
  if (keys.is_given("hybrid_override_pattern")) {
    for (const char letter : keys.text("hybrid_override_pattern"))
      kinds.push_back(letter == 'E' ? LayerKind::Sparse : LayerKind::Dense);
  } else if (as<Json::array_t>(keys.json("moe_layer_freq")) != nullptr) {
    for (const int64_t flag : number_list(keys, "moe_layer_freq"))
      kinds.push_back(flag != 0 ? LayerKind::Sparse : LayerKind::Dense);
  }
  return kinds;
}

// From the keys that give a rule. Those that a family lacks have defaults that rule nothing out.
std::set<int64_t> ruled_layers(const ConfigKeys& keys, int64_t count) {
  std::set<int64_t> layers;
  if (keys.is_given("moe_layers")) {
    for (const int64_t layer : number_list(keys, "moe_layers")) {
      if (layer >= 0 && layer < count) layers.insert(layer);
    }
    return layers;
  }
  const auto number = [&](std::string_view key, int64_t least) {
    return keys.size(key, least, kLargestCount);
  };
  const int64_t first = std::max(number("first_k_dense_replace", 0), number("moe_layer_start_index", 0));
  const int64_t last = number("moe_layer_end_index", -1);
  const int64_t frequency = number("moe_layer_freq", 1);
  const int64_t step = number("decoder_sparse_step", 1);
  const int64_t period = number("expert_layer_period", 1);
  const int64_t offset = number("expert_layer_offset", 0);
  for (int64_t layer = first; layer < count && (last < 0 || layer <= last); ++layer) {
    if (layer % frequency == 0 && (layer + 1) % step == 0 && layer % period == offset) layers.insert(layer);
  }
  for (const int64_t dense : number_list(keys, "mlp_only_layers")) layers.erase(dense);
  return layers;
}

// "0, 3-60"
std::string describe_ranges(const std::set<int64_t>& numbers) {
  std::vector<std::string> ranges;
  for (const int64_t number : numbers) {
    if (!numbers.contains(number - 1)) {
      ranges.push_back(std::to_string(number));
    } else if (!numbers.contains(number + 1)) {
      ranges.back() += fmt::format("-{}", number);
    }
  }
  return printable(join(ranges, ", "));
}

}  // namespace

int64_t MoeLayers::choose(std::optional<int64_t> wanted) const {
  const int64_t layer = wanted.value_or(*sparse.begin());
  if (sparse.contains(layer)) return layer;
  refuse("layer {} {}; --layer can be {}", layer,
         layer >= 0 && layer < count ? "is dense, not an MoE layer" : "does not exist",
         describe_ranges(sparse));
}

MoeLayers read_moe_layers(const ConfigKeys& keys) {
  const std::vector<LayerKind> kinds = listed_kinds(keys);
  const bool counted = keys.is_given("num_hidden_layers") || kinds.empty();
  MoeLayers layers{.count = counted ? keys.size("num_hidden_layers", 1, kLargestCount)
                                    : std::min<int64_t>(std::ssize(kinds), kLargestCount)};
  if (kinds.empty()) {
    layers.sparse = ruled_layers(keys, layers.count);
    layers.hashed = {layers.sparse.begin(),
                     layers.sparse.lower_bound(keys.size("num_hash_layers", 0, kLargestCount))};
  }
  for (int64_t layer = 0; layer < std::min<int64_t>(layers.count, std::ssize(kinds)); ++layer) {
    if (kinds[layer] != LayerKind::Dense) layers.sparse.insert(layer);
    if (kinds[layer] == LayerKind::Hashed) layers.hashed.insert(layer);
  }
  if (!layers.hashed.empty() && keys.is_fixed("num_hash_layers"))
    refuse("'mlp_layer_types' has hash_moe layers, but this model_type has none");
  if (layers.sparse.empty()) refuse("none of its {} layers is an MoE layer", layers.count);
  return layers;
}

}  // namespace moecheck
