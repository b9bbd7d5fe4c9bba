// What a checkpoint's configuration says about its quantization, whoever wrote it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cases/files/json.h"

namespace moecheck {

// One way in which some of the model's linears are quantized.
struct DeclaredScheme {
  std::string scheme;
  std::optional<bool> static_inputs;  // none: the tensors tell
  std::string other_activations;      // the checkpoint's own, in words, where they are not the scheme's
};

struct QuantConfig {
  std::vector<DeclaredScheme> schemes;  // the routed experts' likeliest first; empty: unquantized
  // Modules left in 16 bits: names, globs, or "re:" and a regular expression.
  std::vector<std::string> excluded;

  bool excludes(const std::string& module) const;
};

// From `config`, whose language model is described by `text`, or else from the hf_quant_config.json in
// `folder`. Refuses, by name, a method or format that is not supported.
QuantConfig read_quant_config(const Json& config, const Json& text, const std::filesystem::path& folder);

}  // namespace moecheck
