// Draws cases for one backend, and learns to avoid what it never takes.
#pragma once

#include <map>

#include "harness/fuzz/random_line.h"

namespace moecheck {

class Explorer {
 public:
  Explorer(FuzzSpace space, uint64_t seed, int64_t first_draw)
      : space_(std::move(space)), seed_(seed), draws_(first_draw), last_taken_(first_draw) {}

  // Returns the next case, or nothing once a long run of draws has held no case that the backend takes.
  std::optional<CaseLine> next();
  void learn(const CaseLine& line, bool taken);

 private:
  struct Record {
    int64_t refused = 0;
    bool taken = false;
  };
  bool is_hopeless(const CaseLine& line) const;

  FuzzSpace space_;
  uint64_t seed_;
  int64_t draws_;
  int64_t last_taken_;
  std::map<std::string, Record> traits_;
};

}  // namespace moecheck
