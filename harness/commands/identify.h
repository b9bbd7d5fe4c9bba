#pragma once

#include "harness/check/session.h"

namespace moecheck {

ExitCode run_identify(const SessionOptions& options);

}  // namespace moecheck
