// Looks, on the reference alone, for inputs that tell a profile from its rivals.
#pragma once

#include "harness/identify/designs.h"

namespace moecheck {

// Probes of one token, on each of which some of the rivals give another output than `best`.
Probes probes_against_rivals(const ProbeLayer& layer, const Profile& best, std::span<const Profile> rivals,
                             const Random& random);

}  // namespace moecheck
