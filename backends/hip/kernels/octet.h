// Threads take eight values of a row at a time.
#pragma once

#include "kernels/block.h"

namespace hip_backend {

inline constexpr int kOctet = 8;

struct Octet {
  float value[kOctet];
};

DEVICE bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

DEVICE float load_value(const Rows& rows, int64_t row, int column) {
  const int64_t index = row * rows.pitch + column;
  return rows.type == Element::F32 ? static_cast<const float*>(rows.data)[index]
                                   : widen(rows.type, static_cast<const uint16_t*>(rows.data)[index]);
}

// Zeros past the row's end.
DEVICE Octet load_octet(const Rows& rows, int64_t row, int column) {
  Octet octet{};
  if (rows.type != Element::F32 && column + kOctet <= rows.columns) {
    const uint16_t* first = static_cast<const uint16_t*>(rows.data) + row * rows.pitch + column;
    if (is_aligned(first)) {
      const Words<4> codes = *reinterpret_cast<const Words<4>*>(first);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) octet.value[i] = widen(rows.type, codes.field<16>(i));
      return octet;
    }
  }
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (column + i < rows.columns) octet.value[i] = load_value(rows, row, column + i);
  }
  return octet;
}

DEVICE Words<4> narrow_octet(Element dtype, const Octet& octet) {
  Words<4> codes{};
#pragma unroll
  for (int i = 0; i < kOctet; ++i) codes.set_field<16>(i, narrow(dtype, octet.value[i]));
  return codes;
}

// Writes no more than `room` codes.
DEVICE void store_octet(uint16_t* first, int room, const Words<4>& codes) {
  if (room >= kOctet && is_aligned(first)) {
    *reinterpret_cast<Words<4>*>(first) = codes;
    return;
  }
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (i < room) first[i] = codes.field<16>(i);
  }
}

}  // namespace hip_backend
