// What a run was asked for. Shards are joined, and a run is resumed, only where that is the same.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "reports/result.h"

namespace moecheck {

// How `other` was asked for something else than `run`, as a sentence about `other`.
std::optional<std::string> other_request(const StoredRun& run, const StoredRun& other);
// Says how the two runs' backends differ, if they do. Their devices are not compared.
std::optional<std::string> other_backends(const StoredRun& run, const StoredRun& other);

// Adds a host to StoredRun::host, unless it is there.
void add_host(StoredRun& run, const std::string& hosts);

}  // namespace moecheck
