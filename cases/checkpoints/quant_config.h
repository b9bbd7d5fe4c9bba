// What a checkpoint's configuration says about the formats of a layer's experts, whoever wrote it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cases/checkpoints/quant_methods.h"
#include "cases/models.h"

namespace moecheck {

struct LayerFormats {
  LinearFormat routed;
  std::optional<LinearFormat> shared;  // present with a shared expert
};

class QuantConfig {
 public:
  QuantConfig() = default;
  // Reads the config.json `root`, whose language model is described by `text`, and the hf_quant_config.json
  // in `folder`.
  QuantConfig(const Json& root, const Json& text, const std::filesystem::path& folder, const Family& family);

  // Looks at one linear only, so it is cheap enough to ask of every layer.
  bool quantizes_experts(int64_t layer) const;
  // Refuses a format that is not supported, and a mixture that a fused layer cannot have.
  LayerFormats formats(const Model& model, int64_t layer) const;

 private:
  struct Source {
    std::string name;
    QuantRules rules;
  };

  LinearFormat format_of(const LinearNames& names) const;
  LinearFormat common_format(const Model& model, int64_t layer, bool shared) const;

  const Family* family_ = nullptr;
  bool wrapped_ = false;
  bool says_fp4_ = false;
  std::vector<Source> sources_;  // a quantization may be stated in several places, which must then agree
};

// "nvfp4", "fp8_tensor scales=static" or "16 bits", for messages.
std::string to_string(const LinearFormat& format);

}  // namespace moecheck
