#include "cases/checkpoints/layer_clamps.h"

#include <cmath>

#include "reference/core/error.h"

namespace moecheck {
namespace {

// A list may go on past the model's layers, for its prediction heads.
std::vector<float> read_limits(const ConfigKeys& keys, std::string_view key, int64_t layers) {
  const std::string name = fmt::format("'{}'", keys.name(key));
  const Json::array_t& listed = items(keys.json(key), name);
  std::vector<float> limits(layers);
  if (listed.empty()) return limits;
  if (std::ssize(listed) < layers) refuse("{} has {} entries for {} layers", name, listed.size(), layers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const Json& entry = listed[layer];
    if (entry.is_null()) continue;
    limits[layer] = entry.is_number() ? entry.get<float>() : -1;
    if (!std::isfinite(limits[layer]) || limits[layer] < 0)
      refuse("{} must list numbers from 0 up, not {}", name, printable(to_json_text(entry), 40));
  }
  return limits;
}

}  // namespace

LayerClamps::LayerClamps(const ConfigKeys& keys, int64_t layers)
    : routed_(read_limits(keys, "swiglu_limits", layers)),
      shared_(read_limits(keys, "swiglu_limits_shared", layers)) {}

Model LayerClamps::apply(Model model, int64_t layer) const {
  const float limit = routed_.at(layer);
  const float shared = model.shared_intermediate > 0 ? shared_.at(layer) : limit;
  if (limit == 0 && shared == 0) return model;
  if (model.activation != Activation{})
    refuse("layer {} has a clamp after its activation, which only plain SiLU can have", layer);
  model.activation.kind = ActivationKind::SiluStep;
  if (limit > 0) model.activation.limit = limit;
  if (shared != limit) model.shared_limit = shared;
  return model;
}

}  // namespace moecheck
