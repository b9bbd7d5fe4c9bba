#pragma once

#include "cases/checkpoints/model_config.h"

namespace moecheck {

// A router that takes another input than the experts: logits = weight times the RMS-normalized input.
struct NormedRouter {
  Tensor weight;  // F32 [experts, hidden], with the norm's gains in it
  float eps = 0;
};

struct StoredLayer {
  LayerSpec spec;
  Problem problem;  // whole, in the checkpoint's own scheme, and still without inputs and static scales
  std::string other_activations;  // a format of the checkpoint, in words, whose activations no scheme has
  // "x_scale" and "act_scale", if the checkpoint has them, and the format of activations that they are for.
  TensorMap input_scales;
  std::string_view calibrated_format;
  std::optional<NormedRouter> normed_router;
};

StoredLayer read_stored_layer(const std::filesystem::path& folder, const ModelConfig& described,
                              int64_t layer);

}  // namespace moecheck
