// The one reader of a config.json, for both `--model` and a checkpoint folder.
#pragma once

#include <filesystem>

#include "cases/checkpoints/families.h"
#include "cases/checkpoints/layer_clamps.h"
#include "cases/checkpoints/moe_layers.h"
#include "cases/checkpoints/quant_config.h"
#include "cases/models.h"

namespace moecheck {

// What a config.json says about a model's MoE layers.
struct ModelConfig {
  Model model;  // what all of them share, so without their formats
  std::shared_ptr<const Family> family;
  std::string other_dtype;    // the configuration's own, where it is not one of 16 bits
  bool states_dtype = false;  // one of 16 bits
  int64_t vocabulary = 0;     // 0: unknown
  float router_norm_eps = 0;
  MoeLayers layers;
  LayerClamps clamps;
  QuantConfig quantization;

  Model with_limits_of(int64_t layer) const { return clamps.apply(model, layer); }
  LayerFormats formats(int64_t layer) const { return quantization.formats(model, layer); }
};

ModelConfig read_model_config(const std::filesystem::path& path);

}  // namespace moecheck
