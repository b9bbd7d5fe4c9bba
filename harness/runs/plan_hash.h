#pragma once

// What a run was asked for, as hashes that store/same_request.h compares.

#include <string>
#include <string_view>

namespace moecheck {

struct SelectedCases;
struct RunRequest;

// For StoredRun::plan. `terms` holds the command's own options. What cannot change a verdict is left out: the
// shard, the device's index, threads, shrinking and output.
std::string plan_hash(const RunRequest& options, const SelectedCases& selected, std::string_view terms);

// For BackendRecord::file_hash. Empty for a Python module, whose files are not known here.
std::string backend_file_hash(const std::string& spec);

}  // namespace moecheck
