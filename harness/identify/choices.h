// The space of profiles, cut into choices that can be searched one at a time.
#pragma once

#include <functional>

#include "harness/identify/expert_steps.h"

namespace moecheck {

struct SearchSpace {
  CaseLine line;
  std::string arch;  // of equivalent units, this architecture's are preferred
  // If given, the space holds only profiles that agree with it and need no further declaration.
  std::optional<Profile> declared;
};

// For a GEMM, Near keeps its unit and its cuts, and the last two add unusual splits and matrix units that
// have no name.
enum class Breadth : uint8_t { Near, Common, All, AnySplit, AnyUnit };

struct Choice {
  std::string name;
  std::vector<ProbeKind> probes;  // that bear on it, the most telling first
  // The profile with each value of this choice, the most plausible first.
  std::function<std::vector<Profile>(const Profile&, Breadth)> values;
  std::optional<ExpertStep> gemm;  // if it is a GEMM's arithmetic
};

// Returns the choices in the order in which probes can isolate them: from the end of the layer to its start,
// and then the fine ones.
std::vector<Choice> choices_for(const SearchSpace& space);

// Where the search starts.
Profile first_guess(const SearchSpace& space);

}  // namespace moecheck
