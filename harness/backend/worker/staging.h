#pragma once

#include <functional>
#include <span>

#include "harness/backend/worker/spans.h"

namespace moecheck {

inline constexpr size_t kStagingBytes = size_t{32} << 20;

// Takes the copies through `pinned`, which has kStagingBytes, and gives `transfer` as many spans at a time as
// fit there. Returns whether it found every expected byte.
bool transfer_staged(const Spans& spans, std::byte* pinned,
                     const std::function<bool(std::span<const moecheck_span>)>& transfer);

}  // namespace moecheck
