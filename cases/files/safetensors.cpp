// The format: a little-endian u64 n, n bytes of JSON, then the data (github.com/huggingface/safetensors).
#include "cases/files/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "cases/files/about_file.h"
#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used as the file stores them");

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;
constexpr size_t kMostAxes = 32;
constexpr std::string_view kMetadataKey = "__metadata__";

struct StoredDType {
  std::string_view name;
  int64_t bits;
  DType dtype;
};
constexpr std::array<StoredDType, 22> kStoredDTypes{{
    {"BOOL", 8, DType::Bool},  {"U8", 8, DType::U8},          {"I8", 8, DType::I8},
    {"U16", 16, DType::U16},   {"I16", 16, DType::I16},       {"U32", 32, DType::U32},
    {"I32", 32, DType::I32},   {"U64", 64, DType::U64},       {"I64", 64, DType::I64},
    {"F16", 16, DType::F16},   {"BF16", 16, DType::BF16},     {"F32", 32, DType::F32},
    {"F64", 64, DType::F64},   {"F8_E4M3", 8, DType::U8},     {"F8_E5M2", 8, DType::U8},
    {"F8_E8M0", 8, DType::U8}, {"F8_E4M3FNUZ", 8, DType::U8}, {"F8_E5M2FNUZ", 8, DType::U8},
    {"F4", 4, DType::U8},      {"F6_E2M3", 6, DType::U8},     {"F6_E3M2", 6, DType::U8},
    {"C64", 64, DType::U8},
}};

struct Entry {
  int64_t begin = 0;
  int64_t end = 0;
  std::string name;
  std::string_view stored_dtype;
  TensorType type;
};

std::string_view as_text(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size()};
}

[[noreturn]] void refuse_cut_off(uint64_t size, uint64_t needed) {
  refuse("it is cut off: it has {} bytes and needs at least {}; download it again", size, needed);
}

std::string_view header_text(std::string_view file) {
  if (file.size() < kLengthBytes) refuse_cut_off(file.size(), kLengthBytes);
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  if (length > kLargestHeader) {
    if (file.starts_with("PK\x03\x04")) refuse("it is a zip or PyTorch archive; convert it to safetensors");
    if (file.starts_with('<')) refuse("it is a web page, not a safetensors file; download it again");
    refuse("it is not a safetensors file: its header would take {} bytes, and the limit is {}", length,
           kLargestHeader);
  }
  if (length > file.size() - kLengthBytes) refuse_cut_off(file.size(), kLengthBytes + length);
  return file.substr(kLengthBytes, length);
}

Shape unsigned_list(const Json& entry, std::string_view key) {
  const auto* items = as<Json::array_t>(member(entry, key));
  if (items == nullptr) refuse("it has no list '{}'", key);
  if (items->size() > kMostAxes) refuse("'{}' is longer than the limit, {}", key, kMostAxes);
  Shape numbers;
  for (const Json& item : *items) {
    const auto* number = as<int64_t>(item);
    if (number == nullptr || *number < 0) {
      refuse("'{}' holds {}, which is not an unsigned integer below 2^63", key,
             printable(to_json_text(item)));
    }
    numbers.push_back(*number);
  }
  return numbers;
}

const StoredDType& stored_dtype(const Json& entry) {
  const auto* name = as<std::string>(member(entry, "dtype"));
  if (name == nullptr) refuse("it has no 'dtype'");
  const StoredDType& row = find_by_name(kStoredDTypes, printable(*name), "dtype");
  if (row.name != *name) refuse("the dtype '{}' must be spelled '{}'", *name, row.name);
  return row;
}

Shape shape_in_memory(const StoredDType& dtype, Shape shape, int64_t bytes) {
  if (dtype.bits == static_cast<int64_t>(8 * byte_width(dtype.dtype))) return shape;
  if (dtype.bits != 4 || shape.back() % 2 != 0) return {bytes};
  shape.back() /= 2;
  return shape;
}

Entry read_entry(const JsonMember& entry) {
  const StoredDType& dtype = stored_dtype(entry.second);
  const Shape shape = unsigned_list(entry.second, "shape");
  const Shape offsets = unsigned_list(entry.second, "data_offsets");
  if (offsets.size() != 2 || offsets[1] < offsets[0]) {
    refuse("'data_offsets' must be a begin and an end, not {}", to_string(offsets));
  }
  const int64_t bits = element_count(shape) * dtype.bits;
  if (bits % 8 != 0) refuse("{}{} does not fill whole bytes", dtype.name, to_string(shape));
  if (bits / 8 != offsets[1] - offsets[0]) {
    refuse("{}{} takes {} bytes, but its offsets hold {}", dtype.name, to_string(shape), bits / 8,
           offsets[1] - offsets[0]);
  }
  return {offsets[0],
          offsets[1],
          entry.first,
          dtype.name,
          {dtype.dtype, shape_in_memory(dtype, shape, bits / 8)}};
}

// Sorted by offset, and known to cover the data without a hole or an overlap.
std::vector<Entry> read_entries(const Json::object_t& header) {
  std::vector<Entry> entries;
  for (const JsonMember& entry : header) {
    if (entry.first == kMetadataKey) continue;
    try {
      entries.push_back(read_entry(entry));
    } catch (const InputError& error) {
      refuse("the tensor '{}': {}", printable(entry.first), error.what());
    }
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      refuse("the tensor '{}' starts at offset {} and not at {}, which leaves {}", printable(entry.name),
             entry.begin, covered, entry.begin < covered ? "an overlap" : "a hole");
    }
    covered = entry.end;
  }
  return entries;
}

Metadata read_metadata(const Json& json) {
  Metadata metadata;
  for (const auto& [key, value] : members(json, "'__metadata__'")) {
    if (as<std::string>(value) == nullptr) refuse("the metadata '{}' must be a string", printable(key));
    metadata[key] = *as<std::string>(value);
  }
  return metadata;
}

}  // namespace

StoredTensor StoredTensor::operator[](int64_t index) const {
  const int64_t count = type.shape.at(0);
  const Tensor entries = bytes.reshaped({count, count == 0 ? 0 : bytes.size() / count});
  return {stored_dtype, {type.dtype, {type.shape.begin() + 1, type.shape.end()}}, entries[index]};
}

StoredTensors index_safetensors(const Tensor& file) {
  const std::string_view text = header_text(as_text(file));
  const Json header = parse_strict_json(text, "its header");
  if (as<Json::object_t>(header) == nullptr) refuse("its header must be a JSON object");
  std::vector<Entry> entries = read_entries(*as<Json::object_t>(header));
  const int64_t start = kLengthBytes + std::ssize(text);
  const int64_t present = file.size() - start;
  const int64_t needed = entries.empty() ? 0 : entries.back().end;
  if (needed > present) refuse_cut_off(file.size(), static_cast<uint64_t>(needed) + start);
  if (needed < present) refuse("it has {} bytes after its last tensor", present - needed);

  StoredTensors stored{.metadata = read_metadata(member(header, kMetadataKey))};
  for (Entry& entry : entries) {
    stored.tensors[entry.name] = {std::string(entry.stored_dtype), std::move(entry.type),
                                  file.slice(start + entry.begin, start + entry.end)};
  }
  return stored;
}

StoredTensors open_safetensors(const std::filesystem::path& path) {
  return about_file(path, [&] { return index_safetensors(map_file(path)); });
}

TensorFile read_safetensors(const std::filesystem::path& path) {
  StoredTensors stored = open_safetensors(path);
  TensorFile file{.metadata = std::move(stored.metadata)};
  for (const auto& [name, tensor] : stored.tensors) file.tensors[name] = tensor.read();
  return file;
}

void write_safetensors(const std::filesystem::path& path, const TensorMap& tensors, const Metadata& metadata,
                       const Metadata& stored_dtypes) {
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;

  std::vector<std::string_view> pieces(2);  // the length and the header come first
  int64_t offset = 0;
  for (const size_t width : {8, 4, 2, 1}) {  // widest first, so that every tensor is aligned
    for (const auto& [name, tensor] : tensors) {
      if (!tensor || byte_width(tensor.dtype()) != width) continue;
      if (name == kMetadataKey) refuse("a tensor cannot be named '{}'", name);
      const auto named = stored_dtypes.find(name);
      const int64_t end = offset + std::ssize(tensor.bytes());
      header[name] = {{"dtype", named != stored_dtypes.end() ? named->second : to_string(tensor.dtype())},
                      {"shape", tensor.shape()},
                      {"data_offsets", {offset, end}}};
      pieces.push_back(as_text(tensor));
      offset = end;
    }
  }
  std::string text = to_json_text(header);
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  pieces[0] = {length.data(), length.size()};
  pieces[1] = text;
  write_file_atomically(path, pieces);
}

}  // namespace moecheck
