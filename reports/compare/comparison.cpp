#include "reports/compare/comparison.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "reports/compare/caveats.h"
#include "reports/gate/pairing.h"
#include "reports/roofline.h"
#include "reports/summary.h"

namespace moecheck {
namespace {

Device device_of(const std::vector<StoredRun>& runs, const Sighting& sighting) {
  const std::vector<Device>& devices = runs[sighting.run].devices;
  const auto found = std::ranges::find(devices, sighting.result->device, &Device::name);
  return found == devices.end() ? Device{.name = sighting.result->device} : *found;
}

std::string flaw_of(const std::vector<StoredRun>& runs, const Sighting& sighting) {
  if (!has_good_time(*sighting.result)) return "has no time";
  const Measurement& time = *sighting.result->measurement;
  return undercut_floor_us(device_of(runs, sighting), time) ? "is far faster than the device allows"
                                                            : unfit_to_compare(time);
}

// Why two passes get no ratio; or empty.
std::string refusal_of(const std::vector<StoredRun>& runs, const PointPair& pair) {
  if (const std::string flaw = flaw_of(runs, *pair.a); !flaw.empty()) return "A " + flaw;
  if (const std::string flaw = flaw_of(runs, *pair.b); !flaw.empty()) return "B " + flaw;
  if (!is_same_model(device_of(runs, *pair.a), device_of(runs, *pair.b)))
    return "the devices share a name, but differ";
  const Measurement& a = *pair.a->result->measurement;
  switch (difference_in_method(a, *pair.b->result->measurement)) {
    case MethodDifference::Timer:
      return "the timers differ";
    case MethodDifference::Cache:
      return fmt::format("only {} had a cold cache", a.cold_cache ? 'A' : 'B');
    case MethodDifference::Graph:
      return fmt::format("only {} was timed as a graph", a.graph ? 'A' : 'B');
    case MethodDifference::None:
      break;
  }
  return "";
}

std::optional<PointResult> point_result(const Sighting* sighting) {
  if (sighting == nullptr) return std::nullopt;
  const Result& result = *sighting->result;
  PointResult point{result.backend, subject_of(result), result.status()};
  if (!has_good_time(result)) return point;
  const Measurement& time = *result.measurement;
  point.us = unfit_to_compare(time).empty() ? mid_median(time.samples_us) : time.median_us;
  if (time.floor_us > 0) point.share = *time.floor_us / *point.us;
  return point;
}

// Two runs may have measured different ceilings. Held each to its own, the slower side could look better.
void hold_to_lower_floor(PointResult& a, PointResult& b) {
  if (!a.share || !b.share) return;
  const double floor = std::min(*a.share * *a.us, *b.share * *b.us);
  for (PointResult* side : {&a, &b}) side->share = floor / *side->us;
}

// Adds the pair to the list that it belongs in, and returns whether that is the timed one.
bool add_point(const std::vector<StoredRun>& runs, const PointPair& pair, DeviceComparison& device) {
  const auto ran = [](const Sighting* side) {
    return side != nullptr && (side->result->failed() || side->result->status() == Status::Pass);
  };
  if (!ran(pair.a) && !ran(pair.b)) return false;
  ComparedPoint point{pair.either().case_line, scheme_or_op(pair.either()), point_result(pair.a),
                      point_result(pair.b)};
  if (!point.a || !point.b) {
    (point.a ? device.only_a : device.only_b).push_back(std::move(point));
  } else if (point.a->status != Status::Pass || point.b->status != Status::Pass) {
    device.other_status.push_back(std::move(point));
  } else if (!point.a->us && !point.b->us) {
    ++device.untimed_passes;
  } else {
    point.refusal = refusal_of(runs, pair);
    const bool is_timed = point.refusal.empty();
    if (is_timed) hold_to_lower_floor(*point.a, *point.b);
    (is_timed ? device.timed : device.refused).push_back(std::move(point));
    return is_timed;
  }
  return false;
}

// `times` are those of `points`, and `chosen` indexes both.
MeanRatio mean_of(const std::string& part, const std::vector<size_t>& chosen,
                  const std::vector<ComparedPoint>& points, const std::vector<TimePair>& times,
                  double process_noise) {
  MeanRatio mean{part, std::ssize(chosen)};
  std::vector<TimePair> own;
  double a_logs = 0;
  double b_logs = 0;
  double with_floors = 0;
  for (const size_t index : chosen) {
    const ComparedPoint& point = points[index];
    own.push_back(times[index]);
    if (!point.ratio.is_within_noise()) ++(point.ratio.value > 1 ? mean.a_faster : mean.b_faster);
    if (!point.a->share || !point.b->share) continue;
    a_logs += std::log(*point.a->share);
    b_logs += std::log(*point.b->share);
    ++with_floors;
  }
  mean.ratio = time_ratio(own, 1, process_noise);
  if (with_floors > 0) {
    mean.a_share = std::exp(a_logs / with_floors);
    mean.b_share = std::exp(b_logs / with_floors);
  }
  return mean;
}

void add_ratios(DeviceComparison& device, const std::vector<TimePair>& times, bool by_kernel,
                double process_noise) {
  using Parts = std::map<std::string, std::vector<size_t>>;
  Parts all;
  Parts schemes;
  Parts kernels;
  for (size_t i = 0; i < times.size(); ++i) {
    ComparedPoint& point = device.timed[i];
    point.ratio = time_ratio({&times[i], 1}, std::ssize(times), process_noise);
    all[""].push_back(i);
    schemes[point.scheme].push_back(i);
    if (by_kernel) kernels[point.b->subject].push_back(i);
  }
  for (const Parts* parts : {&all, &schemes, &kernels}) {
    if (parts != &all && parts->size() < 2) continue;
    for (const auto& [part, chosen] : *parts) {
      if (parts == &all || chosen.size() > 1)
        device.means.push_back(mean_of(part, chosen, device.timed, times, process_noise));
    }
  }
}

// Failures come before cases that one side merely does not take.
void put_failures_first(std::vector<ComparedPoint>& points) {
  std::ranges::stable_partition(points, [](const ComparedPoint& point) {
    return (point.a && is_failure(point.a->status)) || (point.b && is_failure(point.b->status));
  });
}

}  // namespace

bool TwoWayComparison::has_common_point() const {
  return std::ranges::any_of(
      devices, [](const DeviceComparison& device) { return device.points_on_both_sides() > 0; });
}

TwoWayComparison compare_sides(const std::vector<StoredRun>& runs, const SideToCompare& a,
                               const SideToCompare& b, double process_noise) {
  std::map<std::string, std::vector<PointPair>> by_device;
  for (const PointPair& pair : pair_points(a, b)) by_device[pair.either().device].push_back(pair);
  TwoWayComparison comparison{describe_side(runs, a), describe_side(runs, b)};
  std::vector<PointPair> timed;
  for (const auto& [name, pairs] : by_device) {
    DeviceComparison device{name};
    std::vector<TimePair> times;
    for (const PointPair& pair : pairs) {
      if (!add_point(runs, pair, device)) continue;
      times.push_back({&*pair.a->result->measurement, &*pair.b->result->measurement});
      timed.push_back(pair);
    }
    add_ratios(device, times, compares_each_kernel_with_itself(a, b), process_noise);
    for (auto* points : {&device.other_status, &device.only_a, &device.only_b}) put_failures_first(*points);
    if (device.points_on_both_sides() > 0 || !device.only_a.empty() || !device.only_b.empty())
      comparison.devices.push_back(std::move(device));
  }
  std::ranges::stable_partition(
      comparison.devices, [](const DeviceComparison& device) { return device.points_on_both_sides() > 0; });
  comparison.notes = caveats_of(runs, a, b, timed);
  return comparison;
}

}  // namespace moecheck
