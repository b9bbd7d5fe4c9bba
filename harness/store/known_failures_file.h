#pragma once

#include <filesystem>
#include <vector>

#include "reports/gate/known_failure.h"

namespace moecheck {

// Refuses an entry that has no reason, or that is too vague to tell one fault from another.
std::vector<KnownFailure> read_known_failures(const std::filesystem::path& path);

}  // namespace moecheck
