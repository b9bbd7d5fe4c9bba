#pragma once

#include <filesystem>

#include "cases/files/safetensors.h"
#include "harness/verify/vector_op.h"

namespace moecheck {

inline constexpr std::string_view kCheckpointOp = "checkpoint_moe_layer";

// Runs, weight-only, the checkpoint beside the file `expected`, which has that `metadata`.
VectorOp checkpoint_vector_op(const std::filesystem::path& expected, const Metadata& metadata);

}  // namespace moecheck
