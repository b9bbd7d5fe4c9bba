#pragma once

#include "harness/check/session.h"

namespace moecheck {

ExitCode run_bench(const SessionOptions& options, const TimingOptions& timing);

}  // namespace moecheck
