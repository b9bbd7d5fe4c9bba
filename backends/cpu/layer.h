#pragma once

#include <functional>

#include "router.h"

namespace cpu_backend {

void run_layer(const Call& call);

// The given routing, or the router's.
Choices layer_choices(const Call& call);
bool is_past_capacity(const Call& call);

// A collective call runs the routed experts on the tokens that arrive, and the shared one on its own.
enum class Serves : uint8_t { Both, Routed, Shared };
// The dynamic per-tensor scales that other ranks take part in.
struct CommonScales {
  float x_amax = 0;
  std::function<float(float own)> act_amax;  // may be empty
};
// What the experts of this rank add to each row of `out`. `choices` are of physical experts.
Rows layer_sums(const Call& call, Rows x, Choices choices, Serves serves, CommonScales common = {});

// The stages that run_layer() can write for this call, with commas between them.
std::string layer_stages(const Call& call);

}  // namespace cpu_backend
