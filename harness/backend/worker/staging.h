#pragma once

#include <functional>
#include <span>

#include "harness/backend/worker/spans.h"

namespace moecheck {

// How much pinned memory serves copies of so many bytes in all. More takes long to pin, but spares a large
// copy from waiting many times for its slowest thread.
size_t staging_bytes_for(size_t copied_bytes);

// Takes the copies through `pinned` in batches, and prepares each while `transfer` has the one before.
// Returns whether it found every expected byte.
bool transfer_staged(const Spans& spans, std::span<std::byte> pinned,
                     const std::function<bool(std::span<const moecheck_span>)>& transfer);

}  // namespace moecheck
