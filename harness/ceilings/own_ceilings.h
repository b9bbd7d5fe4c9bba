// Ceilings for a device that nothing measures: the best that the backend's own calls reach.
#pragma once

#include "harness/check/session.h"

namespace moecheck {

// A peak for each number type of the session's cases, and a bandwidth, as far as the backend takes such
// calls.
Device own_ceilings(Session& session, Subject& subject);

}  // namespace moecheck
