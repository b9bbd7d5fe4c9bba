// One run from its shards.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/store/run_folder.h"

namespace moecheck {

struct StoredShard {
  std::string name;  // as the user gave it
  std::filesystem::path folder;
  StoredRun run;
};

// In the order of their indices. Refuses, naming them all, any that is given twice or is of another run than
// most are, and one that is stored in `out`.
std::vector<StoredShard> read_shards(const std::vector<std::string>& names, const std::filesystem::path& out);

// StoredRun::unmet names the shards that are missing or incomplete, or that ran other backends. Failure files
// are copied to `out`.
StoredRun join_shards(const std::vector<StoredShard>& shards, const std::optional<RunFolder>& out);

}  // namespace moecheck
