#pragma once

#include "harness/check/session.h"

namespace moecheck {

ExitCode run_check(const SessionOptions& options, Properties properties);

}  // namespace moecheck
