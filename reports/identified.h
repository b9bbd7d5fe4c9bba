// What reports say of the profiles that `check` identified.
#pragma once

#include "reports/result.h"

namespace moecheck {

// The text of each distinct profile, by the name of its file.
std::map<std::string, std::string> identified_profile_files(const StoredRun& run);
std::vector<std::string> identification_remarks(const StoredRun& run);

}  // namespace moecheck
