// Placing tensors in a memory file, between guard bytes.
#pragma once

#include <string>
#include <vector>

#include "harness/backend/protocol/files.h"
#include "harness/backend/protocol/messages.h"
#include "reports/failure_causes.h"

namespace moecheck {

// Around and between what a backend reads: NaN in every float type, so that a stray read shows in the result.
inline constexpr std::byte kReadGuard{0xFF};
// Around what it writes: small and finite in every float type, so that even adding to it changes it.
inline constexpr std::byte kWriteGuard{0xA5};

class RegionPlanner {
 public:
  // `row_padding` elements follow each row.
  Region place(const std::string& name, const TensorType& type, int64_t row_padding = 0);
  std::vector<Region> place_all(const TensorTypes& types);
  int64_t file_size() const { return end_; }

 private:
  int64_t end_ = 0;
};

// A byte changed, `offset` bytes from the region's first element.
cause::DamagedBuffer damage_at(cause::DamagedBuffer::Role role, const Region& region, int64_t offset);

// The index of the element of that number in row-major order.
Shape index_of(const Shape& shape, int64_t element);

}  // namespace moecheck
