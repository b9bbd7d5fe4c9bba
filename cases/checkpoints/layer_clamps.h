#pragma once

#include <vector>

#include "cases/checkpoints/config_keys.h"
#include "cases/models.h"

namespace moecheck {

// The limits of models that cap SiLU's result in some of their layers.
class LayerClamps {
 public:
  LayerClamps() = default;
  LayerClamps(const ConfigKeys& keys, int64_t layers);

  // The model's activation in that layer. Refuses a shared expert with another limit than the routed ones.
  Activation apply(const Model& model, int64_t layer) const;

 private:
  // For each layer, with 0 for no limit.
  std::vector<float> routed_;
  std::vector<float> shared_;
};

}  // namespace moecheck
