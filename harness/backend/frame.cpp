#include "harness/backend/frame.h"

#include <algorithm>
#include <cstring>

#include "harness/backend/call_failed.h"
#include "reference/core/error.h"
#include "reference/exchange/kernel_form.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

using Role = cause::DamagedBuffer::Role;

constexpr int64_t kWorkspaceRow = 32768;  // gives the workspace guards of twice this
constexpr size_t kLargestPiece = size_t{1} << 20;

// The offset from the region's first element of the first byte from `from` on that is not as expected.
std::optional<int64_t> first_unlike(const Descriptor& file, const Region& region, int64_t from,
                                    std::span<const std::byte> expected) {
  // In pieces, since an input may be of gigabytes.
  std::vector<std::byte> piece(std::min(expected.size(), kLargestPiece));
  for (size_t at = 0; at < expected.size(); at += piece.size()) {
    piece.resize(std::min(piece.size(), expected.size() - at));
    const int64_t offset = from + static_cast<int64_t>(at);
    read_at(file, region.offset + offset, piece);
    if (std::memcmp(piece.data(), &expected[at], piece.size()) == 0) continue;
    return offset + (std::ranges::mismatch(piece, expected.subspan(at)).in1 - piece.begin());
  }
  return std::nullopt;
}

void check_guards(const Descriptor& file, Role role, const Region& region, std::byte value,
                  std::vector<cause::DamagedBuffer>& violations) {
  const std::vector<std::byte> guard(region.guard, value);
  for (const int64_t from : {-region.guard, region.bytes}) {
    if (const std::optional<int64_t> offset = first_unlike(file, region, from, guard)) {
      violations.push_back(damage_at(role, region, *offset));
    }
  }
}

// Calls visit(offset, values, padding) for each row of a padded input, and once for any other.
template <typename Visit>
void for_each_stretch(const Region& region, const Tensor& tensor, Visit visit) {
  const std::span<const std::byte> bytes = tensor.bytes();
  if (std::ssize(bytes) == region.bytes) return visit(0, bytes, 0);
  const auto width = static_cast<int64_t>(byte_width(tensor.dtype()));
  const int64_t row_bytes = tensor.dim(-1) * width;
  const int64_t stride = region.strides[tensor.rank() - 2] * width;
  for (int64_t row = 0; row * stride < region.bytes; ++row)
    visit(row * stride, bytes.subspan(row * row_bytes, row_bytes), stride - row_bytes);
}

bool is_poison(const Tensor& tensor, int64_t element, uint8_t poison) {
  const size_t width = byte_width(tensor.dtype());
  return std::ranges::all_of(tensor.bytes().subspan(element * width, width),
                             [&](std::byte byte) { return byte == std::byte{poison}; });
}

}  // namespace

Frame::Frame(const Case& test, const std::vector<std::string>& stages)
    : problem_(test.problem), results_(kernel_output_types(problem_)) {
  for (const auto& [name, type] : kernel_input_types(problem_)) {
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

const TensorMap& Frame::inputs() const {
  if (!inputs_) inputs_ = kernel_inputs(problem_);
  return *inputs_;
}

Descriptor Frame::write() const {
  Descriptor file = create_memory_file(file_size());
  for (const Region& input : request_.inputs) {
    write_guards(file, input, kReadGuard);
    for_each_stretch(
        input, inputs().at(input.name), [&](int64_t at, std::span<const std::byte> values, int64_t padding) {
          write_at(file, input.offset + at, values);
          write_at(file, input.offset + at + std::ssize(values), std::vector(padding, kReadGuard));
        });
  }
  for (const Region& output : request_.outputs) write_guards(file, output, kWriteGuard);
  write_guards(file, request_.workspace, kWriteGuard);
  return file;
}

Params Frame::rotate_first_row(const Descriptor& file, int64_t places) const {
  std::string name = data_input(problem_.inputs);
  if (name.empty()) return {};
  if (!inputs().contains(name)) name += "_q";
  Tensor row = inputs().at(name);
  while (row.rank() > 1) row = row[0];
  row = rotated_row(row, places);
  write_at(file, std::ranges::find(request_.inputs, name, &Region::name)->offset, row.bytes());
  return {{"fresh", name}, {"fresh_bytes", std::ssize(row.bytes())}};
}

void Frame::write_expected(const Descriptor& file, const Tensor& out) const {
  write_at(file, std::ranges::find(request_.outputs, "out", &Region::name)->offset, out.bytes());
}

TensorMap Frame::read_outputs(const Descriptor& file, const std::vector<std::string>& written) const {
  TensorMap outputs;
  for (const Region& region : request_.outputs) {
    if (std::ranges::find(written, region.name) == written.end()) {
      if (!is_result(region.name)) continue;
      throw CallFailed(Failure{.kind = FailureKind::MalformedOutput, .tensor = region.name});
    }
    Tensor& tensor = outputs[region.name] = Tensor::uninitialized(region.type.dtype, region.type.shape);
    read_at(file, region.offset, tensor.mutable_bytes());
  }
  return results_of_kernel(problem_, std::move(outputs));
}

std::vector<cause::DamagedBuffer> Frame::violations(const Descriptor& file, bool in_place) const {
  std::vector<cause::DamagedBuffer> found;
  for (const Region& output : request_.outputs) check_guards(file, Role::Output, output, kWriteGuard, found);
  check_guards(file, Role::Workspace, request_.workspace, kWriteGuard, found);
  for (const Region& input : request_.inputs) {
    check_guards(file, Role::Input, input, kReadGuard, found);
    const bool may_change = in_place && input.name == "x";
    std::optional<int64_t> change;
    for_each_stretch(input, inputs().at(input.name),
                     [&](int64_t at, std::span<const std::byte> values, int64_t padding) {
                       const int64_t end = at + std::ssize(values);
                       if (!change && !may_change) change = first_unlike(file, input, at, values);
                       if (!change) change = first_unlike(file, input, end, std::vector(padding, kReadGuard));
                     });
    if (change) found.push_back(damage_at(Role::Input, input, *change));
  }
  return found;
}

std::string data_input(const TensorMap& inputs) {
  for (const char* name : {"x", "a", "z", "logits"}) {
    if (const Tensor input = find_tensor(inputs, name))
      return input.rank() == 2 && input.size() > 0 ? name : "";
  }
  return "";
}

Tensor rotated_row(const Tensor& row, int64_t places) {
  Tensor rotated = row.clone();
  if (places == 0 || row.size() < 2) return rotated;
  const std::span<std::byte> bytes = rotated.mutable_bytes();
  const int64_t elements = 1 + (places - 1) % (row.size() - 1);
  std::ranges::rotate(bytes, bytes.begin() + elements * static_cast<int64_t>(byte_width(row.dtype())));
  return rotated;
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

std::optional<Failure> find_unwritten(const std::string& name, const Tensor& first, uint8_t first_poison,
                                      const Tensor& second, uint8_t second_poison) {
  int64_t count = 0;
  int64_t earliest = 0;
  int64_t latest = 0;
  for (int64_t element = 0; element < first.size(); ++element) {
    if (!is_poison(first, element, first_poison) || !is_poison(second, element, second_poison)) continue;
    if (count++ == 0) earliest = element;
    latest = element;
  }
  if (count == 0) return std::nullopt;
  return Failure{.kind = FailureKind::UnwrittenOutput,
                 .cause = cause::Unwritten{count, first.size(), index_of(first.shape(), earliest),
                                           index_of(first.shape(), latest)},
                 .stage = name,
                 .tensor = name};
}

}  // namespace moecheck
