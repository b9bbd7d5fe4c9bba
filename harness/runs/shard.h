// Splitting a run's cases among processes that never talk to each other.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

struct SelectedCase;

struct Shard {
  int64_t index = 0;
  int64_t count = 0;  // 0: the whole run
};

inline constexpr int64_t kMostShards = 10'000;

// "I/N", with I from 0.
Shard parse_shard(std::string_view text);

// In any one unit of time.
struct Workload {
  std::string weights;  // equal for cases that share theirs
  double setup = 0;     // paid once by each shard that needs those weights
  double work = 0;
};

Workload estimate_workload(const SelectedCase& selected);

// The shard of each case; the same on every machine.
std::vector<int64_t> assign_shards(const std::vector<Workload>& cases, int64_t shards);

}  // namespace moecheck
