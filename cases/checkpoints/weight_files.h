#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "cases/files/safetensors.h"
#include "reference/formats/format.h"

namespace moecheck {

// A checkpoint's tensors by name, in one file or in shards. A shard is opened when a tensor in it is needed.
class WeightFiles {
 public:
  explicit WeightFiles(std::filesystem::path folder);

  bool has(std::string_view name) const { return shard_of_.contains(name); }
  std::vector<std::string> names_ending_in(std::string_view suffix) const;
  // The names that start with `prefix`, and that get() has not been asked for.
  std::vector<std::string> unread_names(std::string_view prefix) const;
  // Refuses, and names them all, if any shards with a tensor whose name has one of the `prefixes` are
  // missing.
  void require_shards(const std::vector<std::string>& prefixes) const;
  // These refuse a missing tensor or shard, and the second also another shape.
  const StoredTensor& get(const std::string& name);
  const StoredTensor& get(const std::string& name, const Shape& shape);
  // Reads a tensor that is stored as F32, BF16 or F16, and converts it to `format`.
  Tensor floats(const std::string& name, const Shape& shape, const Format& format = kF32);

 private:
  void read_index(const std::filesystem::path& path);
  const StoredTensors& shard(const std::string& file, const std::string& needed_for);

  std::filesystem::path folder_;
  std::map<std::string, std::string, std::less<>> shard_of_;
  std::map<std::string, StoredTensors> opened_;
  std::set<std::string, std::less<>> read_;
};

bool is_float(const StoredTensor& tensor);
std::string to_string(const StoredTensor& tensor);  // "F8_E4M3[128,256]"
// A tensor of F32, BF16 or F16, rounded to `format`.
Tensor as_format(const Tensor& tensor, const Format& format);
// Transposes a matrix whose elements have 1, 2 or 4 bytes.
Tensor transpose(const Tensor& matrix);

}  // namespace moecheck
