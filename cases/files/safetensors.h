#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "reference/core/tensor.h"

namespace moecheck {

using Metadata = std::map<std::string, std::string, std::less<>>;

struct TensorFile {
  // Views of the mapped file, so only what is read gets loaded; unaligned ones are copies. 8-bit floats and
  // packed F4 come as U8.
  TensorMap tensors;
  std::map<std::string, std::string, std::less<>> stored_dtypes;  // as the file spells them: "F8_E4M3"
  Metadata metadata;
};

// Refuses, naming the file and the cause, whatever the format forbids.
TensorFile read_safetensors(const std::filesystem::path& path);

// Replaces the file atomically.
void write_safetensors(const std::filesystem::path& path, const TensorMap& tensors, const Metadata& metadata);

}  // namespace moecheck
