#pragma once

#include <random>

#include "harness/verdicts/legal/profiles.h"

namespace moecheck {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  uint64_t below(uint64_t count) { return engine_() % count; }
  bool one_in(uint64_t count) { return below(count) == 0; }
  template <typename T = std::string>
  T pick(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

struct DrawnProfile {
  Profile profile;   // complete, unless the problem allows none to be
  Profile declared;  // required_declaration() of it
  std::string arch;  // a device that could run it
};

// A profile from the whole legal space of a problem; the same on every machine. With `extras`,
// about one in four has something that must be declared.
DrawnProfile draw_legal_profile(const Problem& problem, uint64_t seed, bool extras = true);

}  // namespace moecheck
