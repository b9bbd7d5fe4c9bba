// A GPU's clocks, and whether it is throttled. backends/python/moecheck/_worker/sensors.py is the twin.
#pragma once

#include <moecheck/backend.h>

#include <optional>

namespace plumbing {

// What the driver does not tell is empty.
struct GpuState {
  std::optional<double> clock_mhz;
  std::optional<double> memory_clock_mhz;
  std::optional<bool> throttled;
};

inline void put_state(const GpuState& state, const moecheck_reply* reply) {
  if (state.clock_mhz) moecheck_put_real(reply, "clock_mhz", *state.clock_mhz);
  if (state.memory_clock_mhz) moecheck_put_real(reply, "memory_clock_mhz", *state.memory_clock_mhz);
  if (state.throttled) moecheck_put_bool(reply, "throttled", *state.throttled ? 1 : 0);
}

}  // namespace plumbing
