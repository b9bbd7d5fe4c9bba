#pragma once

#include "cases/checkpoints/model_config.h"

namespace moecheck {

struct StoredLayer {
  LayerSpec spec;
  Problem problem;                // whole, in the checkpoint's own scheme, and still without inputs
  std::string other_activations;  // a format of the checkpoint, in words, whose activations no scheme has
};

StoredLayer read_stored_layer(const std::filesystem::path& folder, const ModelConfig& config, int64_t layer);

}  // namespace moecheck
