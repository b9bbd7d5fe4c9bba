// The space of profiles, cut into choices that can be searched one at a time.
#pragma once

#include <functional>

#include "harness/identify/expert_steps.h"

namespace moecheck {

// AnySplit is for GEMMs only: it adds the unusual numbers of splits.
enum class Breadth : uint8_t { Common, All, AnySplit };

struct Choice {
  std::string name;
  std::vector<ProbeKind> probes;  // that bear on it, the most telling first
  // The profile with each value of this choice, the most plausible first.
  std::function<std::vector<Profile>(const Profile&, Breadth)> values;
  std::optional<ExpertStep> gemm;  // if it is a GEMM's arithmetic
};

// From the end of the layer to its start, and then the fine ones: the order in which probes can isolate them.
std::vector<Choice> choices_for(const CaseLine& line, const std::string& arch);

// Where the search starts.
Profile first_guess(const CaseLine& line);

}  // namespace moecheck
