#include "harness/worker/frame.h"

#include <algorithm>
#include <cstring>

#include "harness/worker/call_failed.h"
#include "harness/worker/protocol/filled.h"
#include "reference/core/error.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

constexpr int64_t kWorkspaceRow = 32768;  // gives the workspace guards of twice this

std::vector<std::byte> read_bytes(const Descriptor& file, int64_t offset, int64_t count) {
  std::vector<std::byte> bytes(count);
  read_at(file, offset, bytes);
  return bytes;
}

// The offset from the region's first element of the first byte in [from, to) that is not `value`.
std::optional<int64_t> first_other(const Descriptor& file, const Region& region, int64_t from, int64_t to,
                                   std::byte value) {
  const std::vector<std::byte> bytes = read_bytes(file, region.offset + from, to - from);
  if (is_filled_with(bytes, value)) return std::nullopt;
  return from + (std::ranges::find_if(bytes, [&](std::byte byte) { return byte != value; }) - bytes.begin());
}

void check_guards(const Descriptor& file, std::string_view role, const Region& region, std::byte value,
                  std::vector<std::string>& violations) {
  for (const int64_t from : {-region.guard, region.bytes}) {
    if (const std::optional<int64_t> offset = first_other(file, region, from, from + region.guard, value)) {
      violations.push_back(describe_change(role, region, *offset));
    }
  }
}

// Leaves only the padding between the rows to compare.
void blank_rows(const Region& region, std::vector<std::byte>& image) {
  const Shape& shape = region.type.shape;
  const auto width = static_cast<int64_t>(byte_width(region.type.dtype));
  for (int64_t at = 0; at < region.bytes; at += region.strides[shape.size() - 2] * width) {
    std::fill_n(image.begin() + at, shape.back() * width, std::byte{0});
  }
}

bool is_poison(const Tensor& tensor, int64_t element, uint8_t poison) {
  const size_t width = byte_width(tensor.dtype());
  return std::ranges::all_of(tensor.bytes().subspan(element * width, width),
                             [&](std::byte byte) { return byte == std::byte{poison}; });
}

}  // namespace

Frame::Frame(const Case& test, const std::vector<std::string>& stages)
    : inputs_(test.problem.inputs), results_(output_types(test.problem)) {
  for (const auto& [name, type] : types_of(inputs_)) {
    const bool padded = name == "x" || name == "logits";
    request_.inputs.push_back(planner_.place(name, type, padded ? test.row_padding : 0));
  }
  TensorTypes outputs = results_;
  const TensorTypes possible = stages.empty() ? TensorTypes() : stage_types(test.problem);
  for (const std::string& stage : stages) {
    if (possible.contains(stage)) outputs.insert(*possible.find(stage));
    if (!outputs.contains(stage)) refuse("this case has no stage '{}'", stage);
  }
  request_.outputs = planner_.place_all(outputs);
  request_.workspace = planner_.place("workspace", {DType::U8, {0, kWorkspaceRow}});
}

Descriptor Frame::write() const {
  Descriptor file = create_memory_file(file_size());
  for (const Region& input : request_.inputs) {
    write_guards(file, input, kReadGuard);
    write_at(file, input.offset, image_of(input));
  }
  for (const Region& output : request_.outputs) write_guards(file, output, kWriteGuard);
  write_guards(file, request_.workspace, kWriteGuard);
  return file;
}

std::vector<std::byte> Frame::image_of(const Region& input) const {
  const Tensor& tensor = inputs_.at(input.name);
  const std::span<const std::byte> bytes = tensor.bytes();
  if (std::ssize(bytes) == input.bytes) return {bytes.begin(), bytes.end()};
  std::vector<std::byte> image(input.bytes, kReadGuard);
  const size_t row_bytes = tensor.dim(-1) * byte_width(tensor.dtype());
  const size_t stride = input.strides[tensor.rank() - 2] * byte_width(tensor.dtype());
  for (size_t row = 0; row * row_bytes < bytes.size(); ++row) {
    std::memcpy(&image[row * stride], &bytes[row * row_bytes], row_bytes);
  }
  return image;
}

TensorMap Frame::read_outputs(const Descriptor& file, const std::vector<std::string>& written) const {
  TensorMap outputs;
  for (const Region& region : request_.outputs) {
    if (std::ranges::find(written, region.name) == written.end()) {
      if (!is_result(region.name)) continue;
      throw CallFailed(Status::Fail, fmt::format("the backend gave no output '{}'", region.name));
    }
    Tensor& tensor = outputs[region.name] = Tensor::uninitialized(region.type.dtype, region.type.shape);
    read_at(file, region.offset, tensor.mutable_bytes());
  }
  return outputs;
}

std::vector<std::string> Frame::violations(const Descriptor& file, bool in_place) const {
  std::vector<std::string> found;
  for (const Region& output : request_.outputs) check_guards(file, "output", output, kWriteGuard, found);
  check_guards(file, "workspace", request_.workspace, kWriteGuard, found);
  for (const Region& input : request_.inputs) {
    check_guards(file, "input", input, kReadGuard, found);
    std::vector<std::byte> sent = image_of(input);
    std::vector<std::byte> returned = read_bytes(file, input.offset, input.bytes);
    if (in_place && input.name == "x") {
      blank_rows(input, sent);
      blank_rows(input, returned);
    }
    if (sent.empty() || std::memcmp(sent.data(), returned.data(), sent.size()) == 0) continue;
    found.push_back(
        describe_change("input", input, std::ranges::mismatch(sent, returned).in1 - sent.begin()));
  }
  return found;
}

bool holds_poison(const Tensor& tensor, uint8_t poison) {
  const std::span<const std::byte> bytes = tensor.bytes();
  const size_t width = byte_width(tensor.dtype());
  for (size_t at = 0; at < bytes.size();) {
    const auto* found = static_cast<const std::byte*>(std::memchr(&bytes[at], poison, bytes.size() - at));
    if (found == nullptr) break;
    const size_t element = (found - bytes.data()) / width;
    if (is_poison(tensor, element, poison)) return true;
    at = (element + 1) * width;
  }
  return false;
}

std::string describe_unwritten(const std::string& name, const Tensor& first, uint8_t first_poison,
                               const Tensor& second, uint8_t second_poison) {
  int64_t count = 0;
  int64_t earliest = 0;
  int64_t latest = 0;
  for (int64_t element = 0; element < first.size(); ++element) {
    if (!is_poison(first, element, first_poison) || !is_poison(second, element, second_poison)) continue;
    if (count++ == 0) earliest = element;
    latest = element;
  }
  if (count == 0) return "";
  return fmt::format("never wrote {} of the {} elements of output '{}': the first is {} and the last {}",
                     count, first.size(), name, index_of(first.shape(), earliest),
                     index_of(first.shape(), latest));
}

}  // namespace moecheck
