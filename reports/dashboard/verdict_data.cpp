#include "reports/dashboard/verdict_data.h"

#include <ranges>

#include "reports/compare/comparison_text.h"
#include "reports/gate/gate_text.h"

namespace moecheck {
namespace {

// The page says how many more there are.
constexpr size_t kMostListedItems = 100;

template <typename Item>
Datum first_items(const std::vector<Item>& items, const auto& convert) {
  return Datum::object(
      {{"count", items.size()}, {"items", Datum::list(std::views::take(items, kMostListedItems), convert)}});
}

Datum finding_datum(const GateFinding* finding) {
  const auto quote_datum = [](const auto& quote) {
    return Datum::list(std::array{quote.first, quote.second});
  };
  return Datum::object({{"subject", finding->subject},
                        {"what", finding->what},
                        {"quotes", Datum::list(finding->quotes, quote_datum)}});
}

Datum ratio_datum(const TimeRatio& ratio) {
  return Datum::object(
      {{"value", ratio.value}, {"low", ratio.low}, {"high", ratio.high}, {"noise", ratio.is_within_noise()}});
}

Datum point_result_datum(const std::optional<PointResult>& result) {
  if (!result) return {};
  return Datum::object({{"backend", result->backend},
                        {"subject", result->subject},
                        {"status", name_of(result->status)},
                        {"us", result->us},
                        {"share", result->share}});
}

Datum compared_point_datum(const ComparedPoint& point) {
  return Datum::object({{"case", point.case_line},
                        {"scheme", point.scheme},
                        {"a", point_result_datum(point.a)},
                        {"b", point_result_datum(point.b)},
                        {"ratio", ratio_datum(point.ratio)},
                        {"refusal", point.refusal}});
}

Datum mean_datum(const MeanRatio& mean) {
  return Datum::object({{"part", mean.part},
                        {"points", mean.points},
                        {"ratio", ratio_datum(mean.ratio)},
                        {"aShare", mean.a_share},
                        {"bShare", mean.b_share}});
}

Datum compared_device_datum(const DeviceComparison& device) {
  return Datum::object({{"device", device.device},
                        {"conclusion", conclusion_of(device)},
                        {"means", Datum::list(device.means, mean_datum)},
                        {"timed", Datum::list(device.timed, compared_point_datum)},
                        {"otherStatus", first_items(device.other_status, compared_point_datum)},
                        {"refused", first_items(device.refused, compared_point_datum)},
                        {"onlyA", first_items(device.only_a, compared_point_datum)},
                        {"onlyB", first_items(device.only_b, compared_point_datum)}});
}

}  // namespace

Datum gate_datum(const GatedRun& gate) {
  const auto section_datum = [](const GateSection& section) {
    return Datum::object({{"title", section.title},
                          {"blocks", section.blocks},
                          {"findings", first_items(section.findings, finding_datum)}});
  };
  return Datum::object({{"baseline", gate.baseline},
                        {"run", gate.run},
                        {"passed", gate.report.outcome() == GateOutcome::Passed},
                        {"outcome", outcome_words(gate.report)},
                        {"scope", Datum::list(gate.report.scope)},
                        {"sections", Datum::list(sections_of(gate.report), section_datum)}});
}

Datum comparison_datum(const TwoWayComparison& comparison) {
  const auto side_datum = [](const ComparedSide& side) {
    return Datum::object(
        {{"name", side.name}, {"sources", Datum::list(side.sources)}, {"labels", Datum::list(side.labels)}});
  };
  const auto note_datum = [](const ComparisonNote& note) {
    return (note.subject.empty() ? "" : note.subject + ": ") + note.what + ".";
  };
  return Datum::object({{"a", side_datum(comparison.a)},
                        {"b", side_datum(comparison.b)},
                        {"notes", Datum::list(comparison.notes, note_datum)},
                        {"devices", Datum::list(comparison.devices, compared_device_datum)}});
}

}  // namespace moecheck
