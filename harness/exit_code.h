#pragma once

namespace moecheck {

enum class ExitCode : int {
  Passed = 0,
  Failed = 1,  // a failure, a mismatch or a regression
  BadInput = 2,
  NothingChecked = 3,  // or a backend that was asked for by name could not start
};

}  // namespace moecheck
