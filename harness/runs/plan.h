// What a run was asked for. Shards are joined, and a run is resumed, only where that is the same.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "reports/result.h"

namespace moecheck {

struct SelectedCases;
struct SessionOptions;

// For Run::plan. `terms` holds the command's own options. What cannot change a verdict is left out: the
// shard, the device's index, threads, shrinking and output.
std::string plan_hash(const SessionOptions& options, const SelectedCases& selected, std::string_view terms);

// For BackendRecord::file_hash. Empty for a Python module, whose files are not known here.
std::string backend_file_hash(const std::string& spec);

// How `other` was asked for something else than `run`, as a sentence about `other`.
std::optional<std::string> other_request(const Run& run, const Run& other);
// The same for the backends that ran, apart from their devices.
std::optional<std::string> other_backends(const Run& run, const Run& other);

// Adds a host to Run::host, unless it is there.
void add_host(Run& run, const std::string& hosts);

}  // namespace moecheck
