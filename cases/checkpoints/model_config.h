#pragma once

#include <filesystem>
#include <set>

#include "cases/checkpoints/families.h"
#include "cases/checkpoints/quant_config.h"
#include "cases/models.h"

namespace moecheck {

// What a config.json says about a model's MoE layers.
struct ModelConfig {
  Model model;
  const Family* family = nullptr;
  const Format* dtype = &kBf16;
  int64_t layers = 0;
  std::set<int64_t> moe_layers;   // never empty
  std::set<int64_t> hash_layers;  // those that route by token id
  QuantConfig quantization;

  // `wanted`, or else the first MoE layer. Refuses any other layer, and names those that would work.
  int64_t choose_layer(std::optional<int64_t> wanted) const;
};

ModelConfig read_model_config(const std::filesystem::path& path);

}  // namespace moecheck
