#include "reference/exchange/row_grouping.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// Padding rows take these in turn. The first is NaN in every float type. A maximum may swallow that, so the
// second is large and finite.
constexpr std::array kPaddingBytes{std::byte{0xFF}, std::byte{0x5B}};

Tensor as_rows(const Tensor& tensor) {
  return tensor.reshaped({element_count({tensor.shape().begin(), tensor.shape().end() - 1}), tensor.dim(-1)});
}

}  // namespace

int64_t aligned_room(int64_t routes, int64_t experts, int64_t alignment) {
  return round_up(routes + std::min(routes, experts) * (alignment - 1), alignment);
}

Shape grouped_axes(const Packing& packing, const Shape& routes, int64_t experts, int64_t capacity) {
  if (packing.rows == RowForm::Masked) return {experts, capacity};
  return packing.grouped() ? Shape{aligned_room(element_count(routes), experts, packing.alignment)} : routes;
}

RowGrouping group_routes(const Packing& packing, const Tensor& ids, int64_t experts, int64_t capacity) {
  RowGrouping grouping{grouped_axes(packing, ids.shape(), experts, capacity),
                       std::vector<int64_t>(ids.size(), -1)};
  std::vector<std::vector<int64_t>> routes_of(experts);
  const std::vector<int64_t> named = to_integers(ids);
  for (int64_t route = 0; route < ids.size(); ++route) {
    if (named[route] < 0 || named[route] >= experts) continue;
    routes_of[named[route]].push_back(route);
    grouping.rows[route] = route;
  }
  if (!packing.grouped()) return grouping;

  const bool masked = packing.rows == RowForm::Masked;
  std::vector<int32_t> counts(experts);
  std::vector<int32_t> row_experts(masked ? 0 : grouping.axes.front(), -1);
  int64_t first = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    std::vector<int64_t>& routes = routes_of[expert];
    const int64_t count = std::ssize(routes);
    if (masked && count > capacity) refuse("expert {} has {} rows, and room for {}", expert, count, capacity);
    // A dispatch hands out rows as they come, so no kernel may count on the order of the tokens.
    if (expert % 2 == 1) std::ranges::reverse(routes);
    for (int64_t i = 0; i < count; ++i) grouping.rows[routes[i]] = first + i;
    if (!masked) std::fill_n(row_experts.begin() + first, count, static_cast<int32_t>(expert));
    counts[expert] = static_cast<int32_t>(count);
    first += masked ? capacity : round_up(count, packing.alignment);
  }
  grouping.tensors["counts"] = Tensor::from_values(DType::I32, {experts}, counts);
  if (!masked) grouping.tensors["row_experts"] = Tensor::from_values(DType::I32, grouping.axes, row_experts);
  return grouping;
}

Tensor spread_rows(const RowGrouping& grouping, const Tensor& values, int64_t routes_per_row) {
  const Tensor source = as_rows(values);
  const Tensor spread = Tensor::uninitialized(values.dtype(), {element_count(grouping.axes), values.dim(-1)});
  for (int64_t row = 0; row < spread.dim(0); ++row)
    std::ranges::fill(spread[row].mutable_bytes(), kPaddingBytes.at(row % 2));
  for (int64_t route = 0; route < std::ssize(grouping.rows); ++route) {
    if (const int64_t row = grouping.rows[route]; row >= 0)
      std::ranges::copy(source[route / routes_per_row].bytes(), spread[row].mutable_bytes().begin());
  }
  Shape shape = grouping.axes;
  shape.push_back(values.dim(-1));
  return spread.reshaped(shape);
}

Tensor collect_rows(std::span<const int64_t> rows, const Tensor& grouped) {
  const Tensor source = as_rows(grouped);
  Tensor collected(grouped.dtype(), {std::ssize(rows), grouped.dim(-1)});
  for (int64_t route = 0; route < std::ssize(rows); ++route) {
    if (rows[route] >= source.dim(0)) refuse("there is no row {} among {}", rows[route], source.dim(0));
    if (rows[route] >= 0)
      std::ranges::copy(source[rows[route]].bytes(), collected[route].mutable_bytes().begin());
  }
  return collected;
}

}  // namespace moecheck
