#pragma once

#include "harness/worker/plugin/call.h"

namespace moecheck {

// Serves the request "time".
Reply time_call(const PluginDevice& device, Call& call, const Params& options, const Mapping& frame);

}  // namespace moecheck
