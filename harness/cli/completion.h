// Shell completion. A shell's script runs `moecheck __complete WORD...` with the words before the cursor's
// and that one, and offers the lines that are printed, or else files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/exit_code.h"

namespace moecheck {

inline constexpr std::string_view kCompleteArgument = "__complete";

ExitCode print_completion_script(const std::string& shell);
// `options` holds those of each command.
ExitCode print_completions(const std::map<std::string, std::vector<std::string>>& options,
                           const std::vector<std::string>& words);

}  // namespace moecheck
