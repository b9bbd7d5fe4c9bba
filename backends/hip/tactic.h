// A tactic is a tile height and, where the instructions are lane-wise code, whose instructions they are.
#pragma once

#include "device.h"

namespace hip_backend {

struct Tactic {
  Target target;
  int tile_size;  // 0: by the load

  int tile_size_for(int routes, int experts) const;
};

// With commas, the default first.
std::string tactic_names();
Tactic read_tactic(const Device& device, const Call& call);

}  // namespace hip_backend
