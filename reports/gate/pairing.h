// Which result of a run answers to which of its baseline.
#pragma once

#include <string>
#include <vector>

#include "reports/result.h"

namespace moecheck {

// What one backend ran on, then and now.
struct DevicePair {
  std::string backend;
  Device before;
  Device after;
  bool same_model = false;  // if not, neither times nor bits can be compared
};

struct ResultPair {
  const Result* before = nullptr;
  const Result* after = nullptr;
  bool same_model = false;
};

// All that a backend checked on a device which it now has not run on.
struct LostDevice {
  std::string backend;
  std::string device;
  int64_t checked = 0;
};

// It points into both runs.
struct Pairing {
  std::vector<DevicePair> devices;
  std::vector<ResultPair> pairs;  // one for each result of the run, in order; `before` is null for a new one
  std::vector<LostDevice> lost_devices;
  std::vector<const Result*> lost;  // the baseline's other results that were checked, and have no answer
};

bool is_same_model(const Device& a, const Device& b);

Pairing pair_results(const StoredRun& baseline, const StoredRun& run);

// An empty call proves nothing by itself, but a run that no longer makes it has lost a case.
inline bool was_checked(const Result& result) {
  return result.outcome.is_conclusive() || (result.status() == Status::Pass && result.rows == 0);
}

}  // namespace moecheck
