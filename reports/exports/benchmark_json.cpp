#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reports/exports/exports.h"
#include "reports/json_text.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

// compare.py prints these to a terminal.
std::string printable_json(std::string_view text) {
  std::string plain = plain_text(text);
  std::ranges::replace(plain, '\n', ' ');
  return json_string(plain);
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

std::string benchmark_context(const StoredRun& run) {
  std::string devices;
  for (const Device& device : run.devices) devices += (devices.empty() ? "" : ", ") + device.name;
  return fmt::format(
      R"({{"date":{},"host_name":{},"executable":"moecheck","moecheck_version":{},"label":{},"devices":{},"complete":{}}})",
      printable_json(run.started), printable_json(run.host), printable_json(run.version),
      printable_json(run.label), printable_json(devices), run.complete);
}

double standard_deviation(const std::vector<double>& samples, double mean) {
  double squares = 0;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  return std::sqrt(squares / static_cast<double>(samples.size() - 1));
}

void append_benchmark(std::string& text, const std::string& name, int64_t family, const Measurement& m) {
  const std::vector<double> samples = m.samples_us.empty() ? std::vector{m.median_us} : m.samples_us;
  const std::string shared = fmt::format(
      R"("family_index":{},"per_family_instance_index":0,"run_name":{},"repetitions":{},"threads":1)", family,
      printable_json(name), samples.size());
  // The device's time stands for both: the host only waits.
  const auto append = [&](const std::string& suffix, const std::string& keys, double us) {
    text +=
        fmt::format(R"({0}{{"name":{1},{2},{3},"real_time":{4:.6g},"cpu_time":{4:.6g},"time_unit":"us"}})",
                    text.ends_with('[') ? "\n" : ",\n", printable_json(name + suffix), shared, keys, us);
  };
  const auto append_aggregate = [&](const std::string& statistic, double us, const std::string& counters) {
    append("_" + statistic,
           fmt::format(
               R"("run_type":"aggregate","aggregate_name":"{}","aggregate_unit":"time","iterations":{}{})",
               statistic, samples.size(), counters),
           us);
  };
  for (size_t i = 0; i < samples.size(); ++i)
    append("", fmt::format(R"("run_type":"iteration","repetition_index":{},"iterations":1)", i), samples[i]);

  std::string counters;
  for (const auto& [key, value] : {std::pair("flops_per_second", 1e6 * m.flops / m.median_us),
                                   std::pair("bytes_per_second", 1e6 * m.bytes / m.median_us),
                                   std::pair("floor_us", m.floor_us.value_or(NAN))}) {
    if (std::isfinite(value)) counters += fmt::format(R"(,"{}":{:.6g})", key, value);
  }
  const double mean = std::reduce(samples.begin(), samples.end()) / static_cast<double>(samples.size());
  append_aggregate("mean", mean, "");
  append_aggregate("median", m.median_us, counters);
  if (samples.size() > 1) append_aggregate("stddev", standard_deviation(samples, mean), "");
}

}  // namespace

std::string benchmark_json(const StoredRun& run) {
  std::string text = fmt::format("{{\"context\":{},\n\"benchmarks\":[", benchmark_context(run));
  const bool with_device = has_several_devices(run);
  int64_t family = 0;
  for (const Result& result : run.results) {
    if (result.measurement)
      append_benchmark(text, benchmark_name(result, with_device), family++, *result.measurement);
  }
  return text + "\n]}\n";
}

}  // namespace moecheck
