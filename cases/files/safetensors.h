#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "reference/core/tensor.h"

namespace moecheck {

using Metadata = std::map<std::string, std::string, std::less<>>;

// A tensor in a mapped file that nothing has touched yet.
struct StoredTensor {
  std::string stored_dtype;  // as the file spells it: "F8_E4M3"
  TensorType type;  // 8-bit floats and packed F4 come as U8; other dtypes without a DType as flat bytes
  Tensor bytes;

  // A view, or a copy if the bytes are not aligned.
  Tensor read() const { return bytes.reinterpreted(type.dtype, type.shape); }
  StoredTensor operator[](int64_t index) const;  // without the first axis
};

struct StoredTensors {
  std::map<std::string, StoredTensor, std::less<>> tensors;
  Metadata metadata;
};

// Reads the header only. Refuses, naming the file and the cause, whatever the format forbids.
StoredTensors open_safetensors(const std::filesystem::path& path);
// Indexes a safetensors file whose bytes are already in memory.
StoredTensors index_safetensors(const Tensor& file);

struct TensorFile {
  // Views of the mapped file, so only what is read gets loaded; unaligned ones are copies. 8-bit floats and
  // packed F4 come as U8.
  TensorMap tensors;
  Metadata metadata;
};

// Reads a safetensors file with all of its tensors.
TensorFile read_safetensors(const std::filesystem::path& path);

// Replaces the file atomically. `stored_dtypes` may name the 8-bit float that a U8 tensor holds.
void write_safetensors(const std::filesystem::path& path, const TensorMap& tensors, const Metadata& metadata,
                       const Metadata& stored_dtypes = {});

}  // namespace moecheck
