#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "json/tree.h"
#include "reports/exports/exports.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

// compare.py prints these to a terminal.
std::string one_line(std::string_view text) {
  std::string plain = plain_text(text);
  std::ranges::replace(plain, '\n', ' ');
  return plain;
}

// compare.py pairs benchmarks by name. Without the device in it, runs on two devices can be compared.
std::string benchmark_name(const Result& result, bool with_device) {
  return subject_of(result) + "/" + (with_device ? result.device + "/" : "") + result.case_line;
}

bool has_several_devices(const StoredRun& run) {
  std::map<std::string_view, std::string_view> devices;
  return std::ranges::any_of(run.results, [&](const Result& result) {
    return result.measurement &&
           devices.try_emplace(result.backend, result.device).first->second != result.device;
  });
}

Json benchmark_context(const StoredRun& run) {
  std::string devices;
  for (const Device& device : run.devices) devices += (devices.empty() ? "" : ", ") + device.name;
  return {{"date", one_line(run.started)}, {"host_name", one_line(run.host)},
          {"executable", "moecheck"},      {"moecheck_version", one_line(run.version)},
          {"label", one_line(run.label)},  {"devices", one_line(devices)},
          {"complete", run.complete}};
}

double standard_deviation(const std::vector<double>& samples, double mean) {
  double squares = 0;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  return std::sqrt(squares / static_cast<double>(samples.size() - 1));
}

void append_benchmark(Json& rows, const std::string& name, int64_t family, const Measurement& m) {
  const std::vector<double> samples = m.samples_us.empty() ? std::vector{m.median_us} : m.samples_us;
  // The device's time stands for both: the host only waits.
  const auto append = [&](const std::string& suffix, const Json& keys, double us) -> Json& {
    Json row{{"name", name + suffix}, {"family_index", family},        {"per_family_instance_index", 0},
             {"run_name", name},      {"repetitions", samples.size()}, {"threads", 1}};
    row.update(keys);
    row.update({{"real_time", json_number(us, 6)}, {"cpu_time", json_number(us, 6)}, {"time_unit", "us"}});
    return rows.emplace_back(std::move(row));
  };
  const auto append_aggregate = [&](const std::string& statistic, double us) -> Json& {
    return append("_" + statistic,
                  {{"run_type", "aggregate"},
                   {"aggregate_name", statistic},
                   {"aggregate_unit", "time"},
                   {"iterations", samples.size()}},
                  us);
  };
  for (size_t i = 0; i < samples.size(); ++i)
    append("", {{"run_type", "iteration"}, {"repetition_index", i}, {"iterations", 1}}, samples[i]);

  const double mean = std::reduce(samples.begin(), samples.end()) / static_cast<double>(samples.size());
  append_aggregate("mean", mean);
  Json& median = append_aggregate("median", m.median_us);
  for (const auto& [key, value] : {std::pair("flops_per_second", 1e6 * m.flops / m.median_us),
                                   std::pair("bytes_per_second", 1e6 * m.bytes / m.median_us),
                                   std::pair("floor_us", m.floor_us.value_or(NAN))}) {
    if (std::isfinite(value)) median[key] = json_number(value, 6);
  }
  if (samples.size() > 1) append_aggregate("stddev", standard_deviation(samples, mean));
}

}  // namespace

std::string benchmark_json(const StoredRun& run) {
  Json rows = Json::array();
  const bool with_device = has_several_devices(run);
  int64_t family = 0;
  for (const Result& result : run.results) {
    if (result.measurement)
      append_benchmark(rows, one_line(benchmark_name(result, with_device)), family++, *result.measurement);
  }
  return to_json_text({{"context", benchmark_context(run)}, {"benchmarks", std::move(rows)}}) + "\n";
}

}  // namespace moecheck
