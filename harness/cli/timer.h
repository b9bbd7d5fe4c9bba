#pragma once

#include <set>

#include "harness/runs/run.h"
#include "reports/hardware/data_sheet.h"

namespace moecheck {

// Times the passes of a run, and finds each device's ceilings when they are first needed.
class Timer {
 public:
  Timer(Run& run, Hardware hardware, TimingOptions options)
      : run_(run), hardware_(std::move(hardware)), options_(std::move(options)) {}

  const Device& rated_device(const BackendUnderTest& tested);
  void time_if_passed(const BackendUnderTest& tested, const Case& test, Examination& examination);

 private:
  Run& run_;
  Hardware hardware_;
  TimingOptions options_;
  std::set<std::string> rated_;
};

}  // namespace moecheck
