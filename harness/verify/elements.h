#pragma once

#include <string>

#include "reference/formats/format.h"

namespace moecheck {

// A tensor's elements one by one, as bits and as numbers, whatever its dtype.
class Elements {
 public:
  // `codes` says what the elements of a U8 or U16 tensor stand for; null: plain integers.
  explicit Elements(Tensor tensor, const Format* codes = nullptr);

  int64_t size() const { return tensor_.size(); }
  uint64_t bits(int64_t index) const;
  double value(int64_t index) const;
  std::string describe(int64_t index) const;  // "0x4140 (12)"
  std::string position(int64_t index) const;  // "[3,17]"

 private:
  Tensor tensor_;
  const Format* format_;
};

}  // namespace moecheck
