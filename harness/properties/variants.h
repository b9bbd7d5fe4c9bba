// Cases made from a case by moving, repeating or spoiling its parts.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "cases/case.h"
#include "cases/tokens.h"

namespace moecheck {

struct Variant {
  Case test;
  // For each row, the row of the original whose result it should have. Empty if the two are not comparable.
  std::vector<int64_t> origins;
  std::optional<Case> spoiled;        // what the backend gets in place of `test`
  std::vector<int64_t> spoiled_rows;  // whose results mean nothing
};

constexpr bool holds_floats(DType dtype) {
  return dtype == DType::F32 || dtype == DType::BF16 || dtype == DType::F16;
}

Variant unchanged(const Case& test);
// `count` tokens from the last backwards, over and over. Each is taken `copies` times in a row.
Variant batch_from_the_end(const Case& test, int64_t count, int64_t copies = 1);

// The rest are for layers, and give nothing where the case leaves no room for them.

// This rank's experts in reverse order, with routing to match, or with the tables of their copies.
std::optional<Variant> with_experts_reversed(const Case& test);
// NaN in x for every third token.
std::optional<Variant> with_nan_rows(const Case& test);
// The last token alone, with NaN in the weights of the experts that it does not use.
std::optional<Variant> with_nan_experts(const Case& test);

}  // namespace moecheck
