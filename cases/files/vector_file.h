// A safetensors file that describes one call of an op: a test vector, or a recorded case.
#pragma once

#include "cases/files/safetensors.h"
#include "reference/core/params.h"

namespace moecheck {

struct VectorFile {
  std::string op;
  Params params;
  TensorMap inputs;
  TensorMap outputs;  // those that the metadata "outputs" lists, and their masks NAME_defined
  Metadata metadata;

  // The JSON object under that metadata key; empty if there is none.
  Params metadata_params(std::string_view key) const;
};

VectorFile read_vector_file(const std::filesystem::path& path);

}  // namespace moecheck
