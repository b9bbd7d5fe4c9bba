// Each hang costs a whole time limit, so a backend that does nothing else would keep a run busy for days.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "reports/result.h"

namespace moecheck {

class HangLimit {
 public:
  void add(const Result& result);
  // Why the case that `blank` stands for is not to be run, if it is not.
  std::optional<Unmet> verdict_on(const Result& blank) const;

 private:
  // Hangs since the last answer: of a backend, and of each of its tactics in each scheme.
  std::map<std::string, int64_t> of_backend_;
  std::map<std::pair<std::string, std::string>, int64_t> of_part_;
};

}  // namespace moecheck
