#include "cases/checkpoints/weight_files.h"

#include <set>

#include "cases/checkpoints/hub_cache.h"
#include "cases/files/about_file.h"
#include "cases/files/json.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

// A link that leads nowhere counts, so that opening it can say so.
bool is_listed(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

// The file itself may be a link, as in a Hugging Face cache. Nothing on the way to it may.
void check_shard_name(const fs::path& folder, const std::string& name) {
  const fs::path relative(name);
  bool inside = relative.has_filename() && relative.is_relative() && printable(name, name.size()) == name;
  fs::path reached;
  for (const fs::path& part : relative) {
    std::error_code error;
    inside = inside && part != ".." && (reached.empty() || !fs::is_symlink(folder / reached, error));
    reached /= part;
  }
  if (!inside)
    refuse("the shard name '{}' leads outside the checkpoint; it must name a file in it", printable(name));
}

template <typename Element>
Tensor transposed(const Tensor& matrix) {
  constexpr int64_t kTile = 32;
  const int64_t rows = matrix.dim(0);
  const int64_t cols = matrix.dim(1);
  Tensor result = Tensor::uninitialized(matrix.dtype(), {cols, rows});
  const std::span<const Element> from = matrix.values<Element>();
  const std::span<Element> to = result.mutable_values<Element>();
  for (int64_t top = 0; top < rows; top += kTile) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = top; row < std::min(top + kTile, rows); ++row)
        to[col * rows + row] = from[row * cols + col];
    }
  }
  return result;
}

}  // namespace

WeightFiles::WeightFiles(fs::path folder) : folder_(std::move(folder)) {
  if (is_listed(folder_ / kSingleFile)) {
    for (const auto& [name, tensor] : shard(kSingleFile, "").tensors) shard_of_[name] = kSingleFile;
  } else if (is_listed(folder_ / kIndexFile)) {
    about_file(folder_ / kIndexFile, [&] { read_index(folder_ / kIndexFile); });
  } else {
    refuse(
        "it has neither {} nor {}; download the weights as safetensors, or use --model with its config.json "
        "for generated ones",
        kSingleFile, kIndexFile);
  }
}

void WeightFiles::read_index(const fs::path& path) {
  const Json index = read_json_file(path);
  std::set<std::string> files;
  for (const auto& [name, entry] : members(member(index, "weight_map"), "'weight_map'")) {
    const auto* file = as<std::string>(entry);
    if (file == nullptr) refuse("'weight_map' must give a file name for '{}'", printable(name));
    if (files.insert(*file).second) check_shard_name(folder_, *file);
    shard_of_[name] = *file;
  }
  if (shard_of_.empty()) refuse("it has no 'weight_map'");
}

void WeightFiles::require_shards(const std::vector<std::string>& prefixes) const {
  std::map<std::string, std::string> first_tensor;
  for (const std::string& prefix : prefixes) {
    for (const auto& [name, file] : shard_of_) {
      if (name.starts_with(prefix)) first_tensor.emplace(file, name);
    }
  }
  std::error_code error;
  std::erase_if(first_tensor,
                [&](const auto& entry) { return std::filesystem::exists(folder_ / entry.first, error); });
  if (first_tensor.empty()) return;
  std::vector<std::string> files;
  files.reserve(first_tensor.size());
  for (const auto& [file, name] : first_tensor) files.push_back(printable(file));
  const std::optional<std::string> command = download_command(folder_);
  refuse("the shard {} is missing, and this layer needs it for '{}'; download {}{}", files.front(),
         printable(first_tensor.begin()->second),
         command ? fmt::format("what the layer lacks with: {} ", *command) : "what the layer lacks: ",
         join(files, " "));
}

const StoredTensors& WeightFiles::shard(const std::string& file, const std::string& needed_for) {
  if (const auto found = opened_.find(file); found != opened_.end()) return found->second;
  if (!is_listed(folder_ / file)) {
    refuse("the shard {} is missing, and this layer needs it for '{}'; download it", printable(file),
           printable(needed_for));
  }
  return opened_[file] = open_safetensors(folder_ / file);
}

std::vector<std::string> WeightFiles::names_ending_in(std::string_view suffix) const {
  std::vector<std::string> names;
  for (const auto& [name, file] : shard_of_) {
    if (name.ends_with(suffix)) names.push_back(name);
  }
  return names;
}

std::vector<std::string> WeightFiles::unread_names(std::string_view prefix) const {
  std::vector<std::string> names;
  for (auto entry = shard_of_.lower_bound(prefix);
       entry != shard_of_.end() && entry->first.starts_with(prefix); ++entry) {
    if (!read_.contains(entry->first)) names.push_back(entry->first);
  }
  return names;
}

const StoredTensor& WeightFiles::get(const std::string& name) {
  read_.insert(name);
  const auto listed = shard_of_.find(name);
  if (listed == shard_of_.end()) refuse("the tensor '{}' is missing", printable(name));
  const auto& tensors = shard(listed->second, name).tensors;
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    refuse("the index puts '{}' in {}, which does not hold it; download both again", printable(name),
           printable(listed->second));
  }
  return found->second;
}

const StoredTensor& WeightFiles::get(const std::string& name, const Shape& shape) {
  const StoredTensor& tensor = get(name);
  if (tensor.type.shape != shape) {
    refuse("the tensor '{}' is {}, but config.json calls for the shape {}", printable(name),
           to_string(tensor), to_string(shape));
  }
  return tensor;
}

Tensor WeightFiles::floats(const std::string& name, const Shape& shape, const Format& format) {
  const StoredTensor& tensor = get(name, shape);
  if (!is_float(tensor))
    refuse("the tensor '{}' is {}, but must be F32, BF16 or F16", printable(name), tensor.stored_dtype);
  return as_format(tensor.read(), format);
}

bool is_float(const StoredTensor& tensor) {
  const DType dtype = tensor.type.dtype;
  return dtype == DType::F32 || dtype == DType::BF16 || dtype == DType::F16;
}

std::string to_string(const StoredTensor& tensor) {
  return tensor.stored_dtype + to_string(tensor.type.shape);
}

Tensor as_format(const Tensor& tensor, const Format& format) {
  return tensor.dtype() == format.storage ? tensor : encode_all(format, tensor.shape(), to_floats(tensor));
}

// The tiles stay in the cache.
Tensor transpose(const Tensor& matrix) {
  const size_t width = byte_width(matrix.dtype());
  return width == 1   ? transposed<uint8_t>(matrix)
         : width == 2 ? transposed<uint16_t>(matrix)
                      : transposed<uint32_t>(matrix);
}

}  // namespace moecheck
