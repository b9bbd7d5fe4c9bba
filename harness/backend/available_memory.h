#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace moecheck {

// What this process can still take without being killed: the least that the machine, its control groups
// and its own limits allow. /proc and /sys are looked for under `root`.
int64_t available_memory(const std::filesystem::path& root = "/");

bool fits_in_memory(int64_t bytes);
// Throws CallFailed (Skipped) unless they fit. `what` is plural.
void require_memory(int64_t bytes, std::string_view what);

}  // namespace moecheck
