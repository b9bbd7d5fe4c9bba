#pragma once

#include "harness/check/examiner.h"
#include "harness/ranks/failure_origin.h"

namespace moecheck {

// Splits the examination of a collective case, with any diagnosis, into one result for each rank. `origin` is
// the backend's latest when the examination ended.
std::vector<Result> results_of_ranks(const Case& whole, const Examination& examination,
                                     const FailureOrigin& origin);

}  // namespace moecheck
