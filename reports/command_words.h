#pragma once

#include <string>
#include <vector>

namespace moecheck {

// A command's words without these options, each of which takes one value.
std::vector<std::string> without_options(const std::vector<std::string>& words,
                                         const std::vector<std::string>& options);

// Just those options, with their values.
std::vector<std::string> only_options(const std::vector<std::string>& words,
                                      const std::vector<std::string>& options);

// For StoredRun::request.
std::vector<std::string> request_in(const std::vector<std::string>& words);

}  // namespace moecheck
