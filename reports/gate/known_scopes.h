// Which known failures speak of which results, however those came out.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "reports/gate/known_failure.h"

namespace moecheck {

// Entries are indexed by their exact KEY=VALUE words, so that a lookup does not grow with their number.
class KnownScopes {
 public:
  explicit KnownScopes(const std::vector<KnownFailure>& entries);

  // The entries' places, ascending.
  std::vector<size_t> covering(const Result& result) const;

 private:
  using Words = std::vector<std::string>;

  // With its names folded.
  struct Scope {
    std::string backend;
    std::string tactic;
    std::string device;
    Words other_words;
  };

  std::vector<Scope> scopes_;
  std::map<Words, std::map<Words, std::vector<size_t>>> by_keys_and_words_;
};

}  // namespace moecheck
