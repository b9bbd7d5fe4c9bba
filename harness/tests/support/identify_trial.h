// Measures identify() on a black box that is the reference under a drawn legal profile.
#pragma once

#include "harness/identify/identify.h"

namespace moecheck {

struct IdentifyTrial {
  CaseLine line;
  Profile truth;
  Identification identification;
  // Between the two profiles, on generated cases of every kind of data that identify() never saw.
  int64_t fresh_outputs = 0;
  int64_t fresh_differing = 0;

  bool claimed() const { return identification.finding == Finding::Identified; }
};

// Consecutive seeds go through the schemes. The seed also draws the layer's options and its profile.
IdentifyTrial run_identify_trial(int64_t seed);

}  // namespace moecheck
