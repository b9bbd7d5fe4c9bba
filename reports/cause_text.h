// What is known about the cause of a failure or of a group, in words.
#pragma once

#include <string>

#include "reports/failure_group.h"

namespace moecheck {

// Empty if it is unknown.
std::string culprit_text(Culprit culprit);
std::string recurrence_text(const Recurrence& recurrence);
// Such as "only fp8_block with tokens > 512: 27 of the 31 such cases fail". Empty without conditions.
std::string conditions_text(const FailureGroup& group);

}  // namespace moecheck
