// Two commits, backends or tactics, point by point. docs/dashboard.md gives the rules.
#pragma once

#include "reports/compare/sides.h"
#include "reports/gate/slowdown.h"

namespace moecheck {

// What one side did at one point.
struct PointResult {
  std::string backend;
  std::string subject;
  Status status = Status::Skipped;
  std::optional<double> us;     // only of a pass
  std::optional<double> share;  // of the roofline
};

struct ComparedPoint {
  std::string case_line;
  std::string scheme;
  std::optional<PointResult> a;
  std::optional<PointResult> b;
  TimeRatio ratio;      // B's time over A's; only of a timed point
  std::string refusal;  // why two passes have no ratio, in our own words
};

// Geometric means over some timed points of one device.
struct MeanRatio {
  std::string part;  // a scheme or a kernel; empty for all points
  int64_t points = 0;
  TimeRatio ratio;
  std::optional<double> a_share;  // over the points at which both sides have a floor
  std::optional<double> b_share;
  int64_t a_faster = 0;
  int64_t b_faster = 0;
};

// Each point is in at most one of the lists.
struct DeviceComparison {
  std::string device;
  std::vector<ComparedPoint> timed;
  std::vector<ComparedPoint> other_status;  // the sides differ, or both fail
  std::vector<ComparedPoint> refused;
  std::vector<ComparedPoint> only_a;
  std::vector<ComparedPoint> only_b;
  int64_t untimed_passes = 0;    // on both sides
  std::vector<MeanRatio> means;  // that of all points is the first

  int64_t points_on_both_sides() const {
    return std::ssize(timed) + std::ssize(other_status) + std::ssize(refused) + untimed_passes;
  }
};

struct ComparedSide {
  std::string name;
  std::vector<std::string> sources;  // its backends with their versions, and its runs
  std::set<std::string> labels;
};

struct ComparisonNote {
  std::string subject;  // from the files, or empty
  std::string what;     // only our own words and numbers
};

// It points into no run.
struct TwoWayComparison {
  ComparedSide a;
  ComparedSide b;
  std::vector<DeviceComparison> devices;
  std::vector<ComparisonNote> notes;

  bool has_common_point() const;
};

// If both sides choose the same kernels and share a backend, as two commits do, each kernel is compared with
// itself. Otherwise a side stands for its fastest passing kernel at each point.
TwoWayComparison compare_sides(const std::vector<StoredRun>& runs, const SideToCompare& a,
                               const SideToCompare& b, double process_noise);

}  // namespace moecheck
