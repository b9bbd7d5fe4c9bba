#pragma once

#include <filesystem>
#include <vector>

#include "reports/gate/known_failure.h"

namespace moecheck {

// Refuses an entry that has no reason, or that is too vague to tell one fault from another.
std::vector<KnownFailure> read_known_failures(const std::filesystem::path& path);
// Makes the file if there is none. Returns whether the old one was set aside, as it is when it was not in the
// form that this writes.
bool add_known_failure(const std::filesystem::path& path, const KnownFailure& entry);

}  // namespace moecheck
