// A case with its inputs in one .safetensors file, so that it replays anywhere.
#pragma once

#include <filesystem>

#include "cases/case.h"

namespace moecheck {

// Opens a recorded case, or a test vector of the op `moe_layer` or `route`. The case's line is the path.
Case read_case_file(const std::filesystem::path& path);

// An output that has the name of an input, as given routing does, is left out. `judged` says how a failure
// was found.
void write_case_file(const std::filesystem::path& path, const Case& recorded, const TensorMap& outputs,
                     const Params& judged = {});

}  // namespace moecheck
