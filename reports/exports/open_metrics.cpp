#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <set>

#include "reports/exports/exports.h"
#include "reports/text.h"

namespace moecheck {
namespace {

std::string metric_label(std::string_view name, std::string_view value) {
  std::string text = std::string(name) + "=\"";
  for (const char c : plain_text(value)) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text + '"';
}

// Only gauges, since Prometheus's older format has no other type that would fit.
class Gauge {
 public:
  Gauge(std::string_view name, std::string_view help) : name_("moecheck_" + std::string(name)), help_(help) {}

  // A series may appear only once, so the first value stands.
  void add(const std::string& labels, std::optional<double> value) {
    if (!value || !std::isfinite(*value) || !series_.insert(labels).second) return;
    samples_ += fmt::format("{}{{{}}} {:.10g}\n", name_, labels, *value);
  }

  std::string text() const {
    if (samples_.empty()) return "";
    const std::string unit = name_.ends_with("_seconds") ? fmt::format("# UNIT {} seconds\n", name_) : "";
    return fmt::format("# TYPE {0} gauge\n{1}# HELP {0} {2}\n{3}", name_, unit, help_, samples_);
  }

 private:
  std::string name_;
  std::string_view help_;
  std::set<std::string> series_;
  std::string samples_;
};

std::optional<double> unix_time(const std::string& utc) {
  std::tm parts{};
  if (strptime(utc.c_str(), "%Y-%m-%dT%H:%M:%SZ", &parts) == nullptr) return std::nullopt;
  return static_cast<double>(timegm(&parts));
}

// These are on every series, so that a night's check, fuzz and bench can be served side by side.
std::string run_labels(const StoredRun& run) {
  return metric_label("kind", run.kind) + "," + metric_label("suite", run.suite);
}

std::string backend_labels(const StoredRun& run, const std::string& backend, const std::string& device) {
  return fmt::format("{},{},{}", run_labels(run), metric_label("backend", backend),
                     metric_label("device", device));
}

std::string run_metrics(const StoredRun& run) {
  Gauge complete("run_complete", "1 if the run is whole, and ended by itself.");
  complete.add(run_labels(run), run.complete && run.shards <= 1 ? 1 : 0);
  Gauge unmet("run_unmet_requirements", "What was asked of the run and not done.");
  unmet.add(run_labels(run), static_cast<double>(run.unmet.size()));
  Gauge started("run_start_time_seconds", "When the run began, in Unix time.");
  started.add(run_labels(run), unix_time(run.started));
  Gauge backends("backend_started", "1 if the backend could start.");
  for (const BackendRecord& backend : run.backends) {
    const auto device = std::ranges::find(run.devices, backend.device, &Device::name);
    backends.add(fmt::format("{},{},{}", backend_labels(run, backend.name, backend.device),
                             metric_label("version", backend.version),
                             metric_label("driver", device == run.devices.end() ? "" : device->driver)),
                 backend.problem.empty() ? 1 : 0);
  }
  return complete.text() + unmet.text() + started.text() + backends.text();
}

// Every status has a series, if only of zero: an alert on failures then has something to watch.
std::string status_metrics(const StoredRun& run) {
  std::map<std::string, std::map<Status, double>> counts;
  for (const Result& result : run.results)
    ++counts[backend_labels(run, result.backend, result.device) + "," + metric_label("scheme", result.scheme)]
            [result.status()];
  Gauge results("results", "Results, by status.");
  for (auto& [labels, by_status] : counts) {
    for (const Status status : all_values(Status{}))
      results.add(labels + "," + metric_label("status", name_of(status)), by_status[status]);
  }
  return results.text();
}

std::string timing_metrics(const StoredRun& run) {
  Gauge median("median_seconds", "The median time of a call.");
  Gauge floor("floor_seconds", "The least time that the roofline allows.");
  Gauge flops("flops_per_second", "Floating-point operations of the matrix products, over the median time.");
  Gauge bytes("bytes_per_second", "Bytes that the call must move, over the median time.");
  Gauge throttled("throttled", "1 if the device was throttled while the call was timed.");
  Gauge stages("stage_seconds", "The median time of one stage.");
  for (const Result& result : run.results) {
    if (!result.measurement) continue;
    const Measurement& m = *result.measurement;
    const std::string labels =
        fmt::format("{},{},{},{}", backend_labels(run, result.backend, result.device),
                    metric_label("scheme", result.scheme), metric_label("tactic", result.tactic),
                    metric_label("case", result.case_line));
    const double seconds = m.median_us / 1e6;
    median.add(labels, seconds);
    if (m.floor_us) floor.add(labels, *m.floor_us / 1e6);
    flops.add(labels, m.flops / seconds);
    bytes.add(labels, m.bytes / seconds);
    throttled.add(labels, m.throttled ? 1 : 0);
    for (const StageTime& stage : m.stages)
      stages.add(labels + "," + metric_label("stage", stage.stage), stage.median_us / 1e6);
  }
  return median.text() + floor.text() + flops.text() + bytes.text() + throttled.text() + stages.text();
}

}  // namespace

std::string open_metrics(const StoredRun& run) {
  return run_metrics(run) + status_metrics(run) + timing_metrics(run) + "# EOF\n";
}

}  // namespace moecheck
