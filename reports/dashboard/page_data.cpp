#include "reports/dashboard/page_data.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>
#include <span>

#include "reports/case_names.h"
#include "reports/cause_text.h"
#include "reports/dashboard/verdict_data.h"
#include "reports/kernels.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr size_t kMostEarlierFailures = 200;

// Inside a script element, no text may look like markup.
std::string script_text(const Datum& data) {
  std::string text;
  for (const char c : to_json_text(data.json))
    text +=
        c == '<' || c == '>' || c == '&' ? fmt::format("\\u{:04x}", static_cast<int>(c)) : std::string(1, c);
  return text;
}

Datum ceilings_datum(const Device& device) {
  std::vector<std::pair<std::string, Ceiling>> ceilings;
  if (device.bandwidth) ceilings.emplace_back("memory", *device.bandwidth);
  ceilings.insert(ceilings.end(), device.peaks.begin(), device.peaks.end());
  if (device.link) ceilings.emplace_back("link", *device.link);
  return Datum::list(ceilings, [](const auto& entry) {
    const auto& [name, ceiling] = entry;
    return Datum::object({{"name", name},
                          {"value", ceiling.value},
                          {"source", ceiling.source},
                          {"lowerBound", ceiling.lower_bound}});
  });
}

Datum device_datum(const DeviceView& view) {
  const auto rated = [](const SheetMatch& match) { return ceilings_datum(match.rated.value_or(Device{})); };
  return Datum::object({{"name", view.device.name},
                        {"arch", base_arch(view.device.arch)},
                        {"driver", view.device.driver},
                        {"units", view.device.compute_units},
                        {"accelerator", view.device.accelerator},
                        {"ceilings", ceilings_datum(view.device)},
                        {"given", rated(view.given)},
                        {"sheet", rated(view.sheet)},
                        {"notes", Datum::list(std::array{view.given.note, view.sheet.note})}});
}

Datum group_datum(const FailureGroup& group) {
  return Datum::object({{"failures", group.failures},
                        {"cause", culprit_text(group.culprit)},
                        {"conditions", conditions_text(group)},
                        {"rate", group.recurrence ? Datum(recurrence_text(*group.recurrence)) : Datum()}});
}

Datum run_datum(const StoredRun& run, bool current) {
  const auto backend_datum = [&](const BackendRecord& backend) {
    const auto device = std::ranges::find(run.devices, backend.device, &Device::name);
    return Datum::object({{"name", backend.name},
                          {"version", backend.version},
                          {"file", backend.file_hash},
                          {"device", backend.device},
                          {"driver", device == run.devices.end() ? Datum() : Datum(device->driver)},
                          {"problem", backend.problem}});
  };
  return Datum::object({{"started", run.started},
                        {"label", run.label},
                        {"kind", run.kind},
                        {"suite", run.suite},
                        {"host", run.host},
                        {"version", run.version},
                        {"command", run.command},
                        {"complete", run.complete},
                        {"shard", run.shard},
                        {"shards", run.shards},
                        {"unmet", Datum::list(run.unmet, unmet_text)},
                        {"passed", count_status(run, Status::Pass)},
                        {"failed", count_failures(run)},
                        {"total", run.results.size()},
                        {"current", current},
                        {"groups", current ? Datum::list(run.groups, group_datum) : Datum()},
                        {"accepted", run.accepted},
                        {"backends", Datum::list(run.backends, backend_datum)}});
}

// The first and the ninth decile of the samples.
std::pair<double, double> spread_of(const Measurement& m) {
  if (m.samples_us.empty()) return {m.median_us, m.median_us};
  std::vector<double> samples = m.samples_us;
  const auto decile = [&](int64_t tenths) {
    const auto place = samples.begin() + (std::ssize(samples) - 1) * tenths / 10;
    std::ranges::nth_element(samples, place);
    return *place;
  };
  return {decile(1), decile(9)};
}

Datum time_datum(const Measurement& m, const Device* device) {
  const auto [low, high] = spread_of(m);
  const auto stage_datum = [](const StageTime& time) {
    return Datum::object({{"name", time.stage}, {"us", time.median_us}});
  };
  return Datum::object({{"us", m.median_us},
                        {"floor", m.floor_us},
                        {"limit", device != nullptr ? limit_of(*device, m) : std::string()},
                        {"flops", m.flops},
                        {"bytes", m.bytes},
                        {"linkBytes", m.link_bytes},
                        {"type", m.number_type},
                        {"samples", m.samples_us.size()},
                        {"low", low},
                        {"high", high},
                        {"timer", m.timer},
                        {"graph", m.graph},
                        {"cold", m.cold_cache},
                        {"mhz", m.clock_mhz},
                        {"throttled", m.throttled},
                        {"stages", Datum::list(m.stages, stage_datum)}});
}

Datum failure_datum(const Sighting& sighting, const StoredRun& run, const GateVerdicts& verdicts) {
  const auto known = verdicts.known.find(sighting.result);
  const int64_t number = sighting.result->failure()->group;
  const FailureGroup* group =
      number >= 1 && number <= std::ssize(run.groups) ? &run.groups[number - 1] : nullptr;
  const Failure& failure = *sighting.result->failure();
  const auto line_datum = [](const auto& line) { return Datum::list(std::array{line.first, line.second}); };
  Datum map;
  if (failure.error_map) {
    const ErrorMap& errors = *failure.error_map;
    map = Datum::object(
        {{"rows", errors.tensor_rows}, {"cols", errors.tensor_cols}, {"cells", Datum::list(errors.cells)}});
  }
  return Datum::object(
      {{"lines", Datum::list(failure_lines(*sighting.result), line_datum)},
       {"stage", failure.stage},
       {"map", map},
       {"group", group != nullptr ? Datum(number) : Datum()},
       {"example", group != nullptr && group->example == sighting.result - run.results.data()},
       {"known", known == verdicts.known.end() ? Datum() : Datum(known->second)},
       {"since", sighting.failing_since},
       {"now", sighting.outcome ? Datum(name_of(*sighting.outcome)) : Datum()}});
}

Datum place_datum(const Result& result) {
  const CasePlace place = place_of_case(result);
  return Datum::object({{"model", place.model}, {"layer", place.layer}, {"tokens", place.tokens}});
}

Datum result_datum(const Sighting& sighting, const StoredRun& run, const GateVerdicts& verdicts) {
  const Result& result = *sighting.result;
  const auto device = std::ranges::find(run.devices, result.device, &Device::name);
  const bool failed = result.failed();
  const std::optional<Verdict> verdict = result.outcome.verdict();
  const bool timed = has_good_time(result);
  return Datum::object(
      {{"case", result.case_line},
       {"backend", result.backend},
       {"subject", subject_of(result)},
       {"device", result.device},
       {"scheme", scheme_or_op(result)},
       {"run", sighting.run},
       {"status", name_of(result.status())},
       {"verdict", verdict ? Datum(name_of(*verdict)) : Datum()},
       {"message", failed || result.message().empty() ? Datum() : Datum(result.message())},
       {"runs", result.implementation.empty() ? Datum() : Datum(result.implementation)},
       {"profile", result.profile},
       {"rows", result.rows},
       {"compared", result.outcome.evidence().rows},
       {"bound", result.outcome.evidence().bound_width},
       {"time",
        timed ? time_datum(*result.measurement, device == run.devices.end() ? nullptr : &*device) : Datum()},
       {"place", timed || failed ? place_datum(result) : Datum()},
       {"failure", failed ? failure_datum(sighting, run, verdicts) : Datum()}});
}

Datum kernel_datum(const KernelRow& row) {
  const auto tally_datum = [](std::string_view name, const PassCount& tally) {
    return Datum::object({{"name", name}, {"passed", tally.passed}, {"failed", tally.failed}});
  };
  return Datum::object({{"backend", row.example->backend},
                        {"subject", subject_of(*row.example)},
                        {"device", row.example->device},
                        {"scheme", row.example->scheme},
                        {"runs", row.implementation},
                        {"all", tally_datum("all", row.all)},
                        {"weakest", row.weakest ? Datum(name_of(*row.weakest)) : Datum()},
                        {"share", row.share_of_roofline},
                        {"options", Datum::list(row.by_option, [&](const auto& entry) {
                           return tally_datum(name_of(entry.first), entry.second);
                         })}});
}

Datum baseline_datum(const Trend& trend) {
  const TimeChange& change = trend.since_baseline;
  if (!trend.baseline || change.kind == TimeChange::Kind::Refused) return {};
  return Datum::object({{"step", trend.baseline},
                        {"ratio", change.after_us / change.before_us},
                        {"slower", change.kind == TimeChange::Kind::Slower},
                        {"faster", change.kind == TimeChange::Kind::Faster}});
}

Datum trend_datum(const Trend& trend) {
  const std::vector<TrendStep>& steps = trend.steps;
  // In thousandths of the median, which keeps a year's page small.
  std::vector<double> below;
  std::vector<double> above;
  for (const TrendStep& step : steps) {
    const Measurement& time = *step.result->measurement;
    const auto [low, high] = spread_of(time);
    below.push_back(std::round(1000 * (1 - low / time.median_us)));
    above.push_back(std::round(1000 * (high / time.median_us - 1)));
  }
  std::vector<Datum> marks;
  for (size_t i = 0; i < steps.size(); ++i) {
    const TimeChange& change = steps[i].change;
    const bool slower = change.kind == TimeChange::Kind::Slower;
    if (slower || change.kind == TimeChange::Kind::Faster) {
      marks.push_back(Datum::object({{"step", i},
                                     {"from", steps[i].compared_with},
                                     {"slower", slower},
                                     {"ratio", change.after_us / change.before_us}}));
    } else if (!change.refusal.empty()) {
      marks.push_back(Datum::object({{"step", i}, {"refusal", change.refusal}}));
    }
  }
  const Result& last = *steps.back().result;
  return Datum::object(
      {{"case", last.case_line},
       {"backend", last.backend},
       {"subject", subject_of(last)},
       {"device", last.device},
       {"scheme", scheme_or_op(last)},
       {"floor", last.measurement->floor_us},
       {"runs", Datum::list(steps, &TrendStep::run)},
       {"us", Datum::list(steps, [](const TrendStep& step) { return step.result->measurement->median_us; })},
       {"below", Datum::list(below)},
       {"above", Datum::list(above)},
       {"baseline", baseline_datum(trend)},
       {"marks", Datum::list(marks)}});
}

Datum calculated_datum(const CalculatedFloors& floors) {
  const auto point_datum = [&](const CalculatedPoint& point) {
    return Datum::object({{"case", point.case_line},
                          {"scheme", point.scheme},
                          {"time", time_datum(point.work, &floors.device)}});
  };
  return Datum::object({{"device", device_datum({.device = floors.device, .sheet = {.note = floors.note}})},
                        {"points", Datum::list(floors.points, point_datum)}});
}

}  // namespace

std::string page_data(const PageContents& contents) {
  const std::vector<StoredRun>& runs = contents.runs;
  const std::span earlier(contents.standing.earlier_failures);
  const auto sighting_datum = [&](const Sighting& sighting) {
    return result_datum(sighting, runs[sighting.run], contents.verdicts);
  };
  const auto listed_run = [&](const StoredRun& run) {
    return run_datum(run, contents.standing.runs.contains(&run - runs.data()));
  };
  return script_text(Datum::object(
      {{"runs", Datum::list(runs, listed_run)},
       {"devices", Datum::list(contents.devices, device_datum)},
       {"results", Datum::list(contents.standing.current, sighting_datum)},
       {"earlier",
        Datum::list(earlier.first(std::min(earlier.size(), kMostEarlierFailures)), sighting_datum)},
       {"kernels", Datum::list(kernel_rows(contents.current), kernel_datum)},
       {"options",
        Datum::list(all_values(LayerOption{}), [](LayerOption option) { return name_of(option); })},
       {"earlierCount", earlier.size()},
       {"threshold", contents.options.rules.slowdown.threshold},
       {"commitUrl", contents.options.commit_url},
       {"gates", Datum::list(contents.verdicts.gates, gate_datum)},
       {"comparisons", Datum::list(contents.comparisons, comparison_datum)},
       {"asked", contents.options.comparison.has_value()},
       {"trends", Datum::list(contents.trends, trend_datum)},
       {"calculated", Datum::list(contents.options.calculated, calculated_datum)}}));
}

}  // namespace moecheck
