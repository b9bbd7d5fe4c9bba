// The outcome of comparing one function or instruction with its model.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace moecheck::confirm {

struct Tally {
  int64_t tried = 0;
  int64_t differing = 0;
  std::string first_difference;  // the input, and both values
};

// Adds part(0) ... part(count - 1), which run on all threads. The first difference is that of the lowest
// part.
Tally sum_over(int64_t count, const std::function<Tally(int64_t)>& part);

struct Finding {
  std::string subject;
  Tally tally;       // nothing tried: it was not run
  std::string note;  // why it was not run, or which unit fits
};

}  // namespace moecheck::confirm
