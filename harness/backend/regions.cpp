#include "harness/backend/regions.h"

#include <algorithm>

#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr int64_t kPage = 4096;
constexpr int64_t kLongestGuard = int64_t{256} << 10;
constexpr int64_t kLargestFile = int64_t{1} << 60;

int64_t width_of(const Region& region) { return static_cast<int64_t>(byte_width(region.type.dtype)); }

}  // namespace

Region RegionPlanner::place(const std::string& name, const TensorType& type, int64_t row_padding) {
  Region region{.name = name, .type = type, .strides = Shape(type.shape.size(), 1)};
  Shape padded = type.shape;
  if (padded.size() > 1) {
    if (row_padding < 0 || row_padding > kLargestFile)
      refuse("a row padding of {} is impossible", row_padding);
    padded.back() += row_padding;
  }
  region.bytes = element_count(padded) * width_of(region);
  for (size_t axis = padded.size(); axis > 1; --axis) {
    region.strides[axis - 2] =
        element_count({region.strides[axis - 1], std::max<int64_t>(padded[axis - 1], 1)});
  }
  // An overrun most often lands in the row after the last.
  const int64_t row_bytes = padded.size() > 1 ? region.strides[padded.size() - 2] * width_of(region) : 0;
  region.guard = std::clamp(round_up(2 * row_bytes, kPage), kPage, kLongestGuard);
  region.offset = end_ + region.guard;
  end_ = round_up(region.offset + region.bytes + region.guard, kPage);
  if (end_ > kLargestFile) refuse("'{}' {} is impossibly large", name, to_string(type));
  return region;
}

std::vector<Region> RegionPlanner::place_all(const TensorTypes& types) {
  std::vector<Region> regions;
  for (const auto& [name, type] : types) regions.push_back(place(name, type));
  return regions;
}

cause::DamagedBuffer damage_at(cause::DamagedBuffer::Role role, const Region& region, int64_t offset) {
  using Side = cause::DamagedBuffer::Side;
  const auto damaged = [&](Side side, int64_t where, Shape index = {}) {
    return cause::DamagedBuffer{role, region.name, to_string(region.type), side, where, std::move(index)};
  };
  if (offset < 0) return damaged(Side::Before, offset);
  if (offset >= region.bytes) return damaged(Side::Past, offset - region.bytes);
  const Shape& shape = region.type.shape;
  int64_t element = offset / width_of(region);
  if (shape.size() > 1) {
    const int64_t row = element / region.strides[shape.size() - 2];
    const int64_t column = element % region.strides[shape.size() - 2];
    if (column >= shape.back()) return damaged(Side::RowPadding, row);
    element = row * shape.back() + column;
  }
  return damaged(Side::Inside, offset, index_of(shape, element));
}

Shape index_of(const Shape& shape, int64_t element) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis > 0; --axis) {
    index[axis - 1] = element % shape[axis - 1];
    element /= shape[axis - 1];
  }
  return index;
}

}  // namespace moecheck
