#pragma once

namespace moecheck {

enum class ExitCode : int {
  Passed = 0,
  Failed = 1,  // a failure, a mismatch or a regression
  BadInput = 2,
  NothingChecked = 3,  // or something that was asked for by name was not
};

}  // namespace moecheck
