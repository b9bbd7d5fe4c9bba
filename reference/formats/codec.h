// encode() and decode() for runs of values, at vector speed and on the calling thread.
#pragma once

#include <cstddef>
#include <span>

#include "reference/formats/format.h"

namespace moecheck {

// The bytes that `count` codes take.
inline int64_t stored_bytes(const Format& format, int64_t count) {
  return format.packed() ? ceil_div(count, 2) : count * static_cast<int64_t>(byte_width(format.storage));
}

// `codes` holds stored_bytes(format, values.size()) bytes. An odd count leaves the last high nibble 0.
void encode_run(const Format& format, std::span<const float> values, std::byte* codes,
                Overflow overflow = Overflow::InfinityOrNan, Rounding rounding = Rounding::NearestEven);
void decode_run(const Format& format, const std::byte* codes, std::span<float> values);

}  // namespace moecheck
