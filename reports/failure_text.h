// The one place where a failure becomes sentences.
#pragma once

#include <string>

#include "reports/failure.h"

namespace moecheck {

// A member is empty where nothing is known.
FailureWords failure_words(const Failure& failure);
std::string replay_text(const Replay& replay);

// "was killed by SIGSEGV (Segmentation fault)"
std::string ending_text(const cause::ProcessEnding& ending);

}  // namespace moecheck
