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

  // The model with that layer's activation and shared limit.
  Model apply(Model model, int64_t layer) const;

 private:
  // The limit of each layer, or 0 where it has none.
  std::vector<float> routed_;
  std::vector<float> shared_;
};

}  // namespace moecheck
