#include "harness/backend/frame.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "harness/backend/call_failed.h"
#include "harness/backend/protocol/pieces.h"
#include "reference/core/error.h"
#include "reference/exchange/kernel_form.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

using Role = cause::DamagedBuffer::Role;

constexpr int64_t kWorkspaceRow = 32768;  // gives the workspace guards of twice this

void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  in_pieces(bytes, [&](int64_t at, int64_t count) { std::memcpy(to + at, from + at, count); });
}

// The offset from the region's first element of the first byte from `from` on that is not as expected.
std::optional<int64_t> first_unlike(const Mapping& file, const Region& region, int64_t from,
                                    std::span<const std::byte> expected) {
  const std::span<const std::byte> found(file.at(region.offset + from), expected.size());
  if (same_bytes(found.data(), expected.data(), std::ssize(expected))) return std::nullopt;
  return from + (std::ranges::mismatch(found, expected).in1 - found.begin());
}

// The same, for so many bytes of one value.
std::optional<int64_t> first_unlike(const Mapping& file, const Region& region, int64_t from, int64_t count,
                                    std::byte value) {
  if (count == 0) return std::nullopt;
  const std::byte* first = file.at(region.offset + from);
  if (*first != value) return from;
  return first_unlike(file, region, from + 1, {first, static_cast<size_t>(count - 1)});
}

void fill_guards(const Mapping& file, const Region& region, std::byte value) {
  for (const int64_t at : {region.begin(), region.offset + region.bytes})
    std::fill_n(file.at(at), region.guard, value);
}

void check_guards(const Mapping& file, Role role, const Region& region, std::byte value,
                  std::vector<cause::DamagedBuffer>& violations) {
  for (const int64_t from : {-region.guard, region.bytes}) {
    if (const std::optional<int64_t> offset = first_unlike(file, region, from, region.guard, value)) {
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

// Ids of one route for each token have no order within a token, so they count as one row.
Tensor as_rows(const Tensor& data) {
  const bool has_single_ids = data.dim(-1) == 1 && (data.dtype() == DType::I32 || data.dtype() == DType::I64);
  const int64_t width = has_single_ids ? data.size() : data.dim(-1);
  return data.reshaped({data.size() / width, width});
}

// Any count of places but 0 gives another order than the row's own.
Tensor rotated_row(const Tensor& row, int64_t places) {
  Tensor rotated = row.clone();
  if (places == 0 || row.size() < 2) return rotated;
  const std::span<std::byte> bytes = rotated.mutable_bytes();
  const int64_t elements = 1 + (places - 1) % (row.size() - 1);
  std::ranges::rotate(bytes, bytes.begin() + elements * static_cast<int64_t>(byte_width(row.dtype())));
  return rotated;
}

// The first element from `from` on, and before `end`, that is `poison` in every byte; else `end`.
int64_t next_poison(const Tensor& tensor, uint8_t poison, int64_t from, int64_t end) {
  const std::byte* bytes = tensor.bytes().data();
  const int shift = std::countr_zero(byte_width(tensor.dtype()));
  const auto is_poison = [&](std::byte byte) { return byte == std::byte{poison}; };
  for (; from < end; ++from) {
    const auto* found =
        static_cast<const std::byte*>(std::memchr(bytes + (from << shift), poison, (end - from) << shift));
    if (found == nullptr) break;
    from = (found - bytes) >> shift;
    if (std::all_of(bytes + (from << shift), bytes + ((from + 1) << shift), is_poison)) return from;
  }
  return end;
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

void Frame::write(const Mapping& file) const {
  for (const Region& input : request_.inputs) {
    fill_guards(file, input, kReadGuard);
    for_each_stretch(input, inputs().at(input.name),
                     [&](int64_t at, std::span<const std::byte> values, int64_t padding) {
                       copy_bytes(file.at(input.offset + at), values.data(), std::ssize(values));
                       std::fill_n(file.at(input.offset + at + std::ssize(values)), padding, kReadGuard);
                     });
  }
  for (const Region& output : request_.outputs) fill_guards(file, output, kWriteGuard);
  fill_guards(file, request_.workspace, kWriteGuard);
}

Params Frame::rotate_first_row(const Mapping& file, int64_t places) const {
  const std::string name = data_input(inputs());
  if (name.empty()) return {};
  const Tensor rows = as_rows(inputs().at(name));
  if (!first_row_) first_row_ = std::min(first_real_row(problem_), rows.dim(0) - 1);
  const Tensor row = rotated_row(rows[*first_row_], places);
  const Region& region = *std::ranges::find(request_.inputs, name, &Region::name);
  const int64_t offset = region.bytes / rows.dim(0) * *first_row_;
  std::ranges::copy(row.bytes(), file.at(region.offset + offset));
  return {{"fresh", name}, {"fresh_offset", offset}, {"fresh_bytes", std::ssize(row.bytes())}};
}

void Frame::write_expected(const Mapping& file, const Tensor& out) const {
  std::ranges::copy(out.bytes(), file.at(std::ranges::find(request_.outputs, "out", &Region::name)->offset));
}

TensorMap Frame::read_outputs(const Mapping& file, const std::vector<std::string>& written) const {
  TensorMap outputs;
  for (const Region& region : request_.outputs) {
    if (std::ranges::find(written, region.name) == written.end()) {
      if (!is_result(region.name)) continue;
      throw CallFailed(Failure{.kind = FailureKind::MalformedOutput, .tensor = region.name});
    }
    Tensor& tensor = outputs[region.name] = Tensor::uninitialized(region.type.dtype, region.type.shape);
    copy_bytes(tensor.mutable_bytes().data(), file.at(region.offset), region.bytes);
  }
  return results_of_kernel(problem_, std::move(outputs));
}

std::vector<cause::DamagedBuffer> Frame::violations(const Mapping& file, bool in_place) const {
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
                       if (!change) change = first_unlike(file, input, end, padding, kReadGuard);
                     });
    if (change) found.push_back(damage_at(Role::Input, input, *change));
  }
  return found;
}

std::string data_input(const TensorMap& inputs) {
  for (const char* name : {"x", "x_q", "a", "z", "y", "logits", "topk_ids"}) {
    if (const Tensor input = find_tensor(inputs, name)) return input.size() > 0 ? name : "";
  }
  return "";
}

Tensor with_rotated_ends(const Tensor& data) {
  const Tensor old = as_rows(data);
  Tensor rows = old.clone();
  const int64_t rows_of_a_token = ceil_div(rows.dim(0), data.dim(0));
  for (int64_t i = 0; i < rows_of_a_token; ++i) {
    for (const int64_t row : {i, rows.dim(0) - 1 - i})
      std::ranges::copy(rotated_row(old[row], old.dim(1) / 2).bytes(), rows[row].mutable_bytes().begin());
  }
  return rows.reshaped(data.shape());
}

bool holds_poison(const Tensor& tensor, uint8_t poison) {
  const auto width = static_cast<int64_t>(byte_width(tensor.dtype()));
  std::atomic<bool> holds = false;
  in_pieces(std::ssize(tensor.bytes()), [&](int64_t at, int64_t count) {
    const int64_t end = (at + count) / width;
    if (next_poison(tensor, poison, at / width, end) < end) holds = true;
  });
  return holds;
}

std::optional<Failure> find_unwritten(const std::string& name, const Tensor& first, uint8_t first_poison,
                                      const Tensor& second, uint8_t second_poison) {
  int64_t count = 0;
  int64_t earliest = 0;
  int64_t latest = 0;
  const int64_t end = first.size();
  // The second poison is the rarer: the first may be what the kernel writes for NaN.
  for (int64_t element = next_poison(second, second_poison, 0, end); element < end;
       element = next_poison(second, second_poison, element + 1, end)) {
    if (next_poison(first, first_poison, element, element + 1) != element) continue;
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
