// Fits a profile to the output of one case, with no further call of the backend.
#pragma once

#include "harness/identify/search.h"

namespace moecheck {

// `whole` has the compared tokens. Returns a profile of the space that gives every one of their bits, if the
// search finds one a few changes from `start`.
std::optional<Profile> fit_to_case(const Observation& whole, const SearchSpace& space, const Profile& start,
                                   Breadth widest);

}  // namespace moecheck
