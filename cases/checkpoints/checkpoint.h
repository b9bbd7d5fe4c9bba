// One MoE layer of a Hugging Face checkpoint folder, as a case. docs/checkpoints.md says what is supported.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cases/case.h"
#include "reference/ops/problem.h"

namespace moecheck {

// Test checkpoints keep their inputs and expected outputs in this file, which is no part of the model.
inline constexpr std::string_view kExpectedFile = "expected.safetensors";

struct CheckpointOptions {
  std::optional<int64_t> layer;   // default: the first MoE layer
  std::string scheme;             // default: the checkpoint's own
  std::optional<int64_t> tokens;  // default: those of the expected file, or else 16 seeded ones
  int64_t seed = 0;
  Rank tp;
  Rank ep;
  bool fuse_shared = false;         // the shared expert becomes one more route, in the routed experts' scheme
  bool weight_only = false;         // the caller will not quantize activations, so any kind of them will do
  std::optional<TensorMap> inputs;  // named as in the expected file, in place of that and of seeded ones
};

// Opens only the files that the layer needs, and reads an expert only when it is asked for.
Case load_checkpoint_case(const std::filesystem::path& folder, const CheckpointOptions& options = {});

}  // namespace moecheck
