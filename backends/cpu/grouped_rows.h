#pragma once

// The rows of a call, which may be grouped by expert among padding, and their scales.

#include "call.h"
#include "scheme.h"

namespace cpu_backend {

class GroupedRows {
 public:
  // `data` is a tensor that has the rows.
  GroupedRows(const Call& call, const DLTensor& data);

  // The real rows' places, counted through all leading axes, and their experts.
  std::span<const int64_t> places() const { return places_; }
  std::span<const int32_t> experts() const { return experts_; }

  Rows load_values(const DLTensor& tensor) const;
  // What x_q and its scales stand for.
  Rows load_quantized(const Storage& storage, int64_t width) const;

  // `scales` has a row for each real one.
  void store_scales(const Storage& storage, const Rows& scales, const DLTensor& tensor) const;

 private:
  enum class Layout : uint8_t { ByRow, ByColumn, Packed };

  // The index of a scale in its tensor: in bytes if they are packed, and else in elements.
  int64_t scale_index(int64_t place, int64_t group, int64_t groups) const;

  const Call& call_;
  Layout layout_;
  int64_t rows_per_matrix_;  // the last leading axis
  std::vector<int64_t> places_;
  std::vector<int32_t> experts_;
};

}  // namespace cpu_backend
