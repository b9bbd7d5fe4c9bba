#include <fmt/core.h>

#include "reports/exports/exports.h"
#include "reports/failure_text.h"
#include "reports/text.h"

namespace moecheck {
namespace {

// A spreadsheet that splits at semicolons or tabs does not see our quotes, and starts cells inside this one.
std::string text_cell(std::string_view text) {
  std::string cell = "\"";
  bool at_start = true;
  for (const char c : plain_text(text)) {
    if (at_start && (c == '=' || c == '+' || c == '-' || c == '@')) cell += '\'';
    at_start = c == ';' || c == '\t' || c == '\n' || (at_start && (c == ' ' || c == '"'));
    cell.append(c == '"' ? 2 : 1, c);
  }
  return cell + '"';
}

std::string number_cell(std::optional<double> value) { return value ? fmt::format("{:.6g}", *value) : ""; }

std::string flag_cell(bool value) { return value ? "true" : "false"; }

using CsvCells = std::vector<std::pair<std::string_view, std::string>>;  // each with its column's name

CsvCells timing_cells(const Measurement& m) {
  return {{"median_us", number_cell(m.median_us)},
          {"floor_us", number_cell(m.floor_us)},
          {"flops", fmt::format("{:.0f}", m.flops)},
          {"bytes", fmt::format("{:.0f}", m.bytes)},
          {"link_bytes", fmt::format("{:.0f}", m.link_bytes)},
          {"samples", std::to_string(m.samples_us.size())},
          {"timer", text_cell(m.timer)},
          {"graph", flag_cell(m.graph)},
          {"cold_cache", flag_cell(m.cold_cache)},
          {"throttled", flag_cell(m.throttled)}};
}

CsvCells row_cells(const StoredRun& run, const Result& result) {
  const std::optional<Verdict> verdict = result.outcome.verdict();
  const Failure* failure = result.failure();
  CsvCells cells{{"case", text_cell(result.case_line)},
                 {"backend", text_cell(result.backend)},
                 {"tactic", text_cell(result.tactic)},
                 {"device", text_cell(result.device)},
                 {"op", text_cell(result.op)},
                 {"scheme", text_cell(result.scheme)},
                 {"status", std::string(name_of(result.status()))},
                 {"verdict", std::string(verdict ? name_of(*verdict) : "")},
                 {"profile", text_cell(result.profile)},
                 {"output_hash", text_cell(result.output_hash)},
                 {"rows", std::to_string(result.rows)},
                 {"rows_checked", std::to_string(result.outcome.evidence().rows)},
                 {"bound_width", number_cell(result.outcome.evidence().bound_width)}};
  for (auto& [column, cell] : timing_cells(result.measurement.value_or(Measurement{})))
    cells.emplace_back(column, result.measurement ? std::move(cell) : "");
  cells.insert(cells.end(),
               {{"stage", text_cell(failure != nullptr ? failure->stage : "")},
                {"pattern", text_cell(failure != nullptr ? failure_words(*failure).pattern : "")},
                {"message", text_cell(result.message())},
                {"label", text_cell(run.label)},
                {"started", text_cell(run.started)},
                {"host", text_cell(run.host)},
                {"complete", flag_cell(run.complete)}});
  return cells;
}

template <typename Part>
std::string csv_line(const CsvCells& cells, Part CsvCells::value_type::* part) {
  std::string line;
  for (const auto& cell : cells) line.append(&cell == cells.data() ? "" : ",").append(cell.*part);
  return line + "\r\n";
}

}  // namespace

std::string results_csv(const StoredRun& run) {
  std::string text = csv_line(row_cells(run, {}), &CsvCells::value_type::first);
  for (const Result& result : run.results)
    text += csv_line(row_cells(run, result), &CsvCells::value_type::second);
  return text;
}

}  // namespace moecheck
