#include "reports/html.h"

#include <fmt/core.h>

#include <algorithm>

#include "reports/roofline.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<title>moecheck report</title><style>
body{font:15px/1.45 system-ui,sans-serif;color:#222;max-width:72rem;margin:1.5rem auto;padding:0 1rem}
h1{font-size:1.4rem}h1.good{color:#00694d}h1.bad,h3{color:#b13a00}h2{font-size:1.15rem;margin-top:2rem}
h3{font-size:1rem;overflow-wrap:anywhere}.scroll{overflow-x:auto}table{border-collapse:collapse}
th,td{text-align:left;padding:.2rem .9rem .2rem 0;border-bottom:1px solid #e3e3e3;vertical-align:top}
td{font-variant-numeric:tabular-nums}dt{font-weight:600}dd{margin:0 0 .3rem;white-space:pre-wrap;overflow-wrap:anywhere}
svg{max-width:min(100%,50rem)}summary{cursor:pointer;margin-top:2rem;font-weight:600}.note{color:#555;overflow-wrap:anywhere}
</style></head><body>
)";

std::string table_html(const Table& table) {
  std::string html = "<div class=\"scroll\"><table>\n";
  for (const auto& row : table) {
    html += "<tr>";
    for (const std::string& cell : row)
      html += fmt::format("<{0}>{1}</{0}>", &row == table.data() ? "th" : "td", escape_markup(cell));
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

std::string section(std::string_view title, const Table& table) {
  return table.size() > 1 ? fmt::format("<h2>{}</h2>\n{}", title, table_html(table)) : "";
}

std::string error_map_html(const ErrorMap& map) {
  if (map.cells.empty()) return "";
  std::string cells;
  for (size_t row = 0; row < map.cells.size(); ++row) {
    for (size_t col = 0; col < map.cells[row].size(); ++col) {
      const int level = std::clamp(map.cells[row][col] - '0', 0, 9);
      if (level > 0)
        cells += fmt::format(R"(<path d="M{} {}h1v1h-1z" opacity="{:.2f}"/>)", col, row, 0.37 + 0.07 * level);
    }
  }
  return fmt::format(
      "<svg viewBox=\"0 0 {} {}\" width=\"512\" height=\"160\" preserveAspectRatio=\"none\" fill=\"#b13a00\" "
      "role=\"img\" "
      "aria-label=\"Error map\" shape-rendering=\"crispEdges\"><rect width=\"100%\" height=\"100%\" "
      "fill=\"#eee\"/>{}</svg>\n"
      "<p class=\"note\">Wrong elements: {} down, {} across.</p>\n",
      map.cells[0].size(), map.cells.size(), cells, counted(map.tensor_rows, "row"),
      counted(map.tensor_cols, "column"));
}

std::string failures_html(const Run& run) {
  std::string html;
  for (const Result& result : run.results) {
    if (!is_failure(result.status)) continue;
    html += fmt::format("<h3>{}: {}, {}</h3>\n<dl>", name_of(result.status),
                        escape_markup(subject_of(result)), escape_markup(result.case_line));
    for (const auto& [label, text] : failure_lines(result))
      html += fmt::format("<dt>{}</dt><dd>{}</dd>", label, escape_markup(text));
    html += "</dl>\n";
    if (result.diagnosis && result.diagnosis->error_map) html += error_map_html(*result.diagnosis->error_map);
  }
  return html.empty() ? html : "<h2>Failures</h2>\n" + html;
}

std::string rooflines_html(const Run& run) {
  std::string html;
  for (const Device& device : run.devices) {
    const std::string plot = roofline_svg(run, device);
    if (plot.empty()) continue;
    Table ceilings{
        {"ceiling", "value", "source"},
        {"bandwidth", fmt::format("{:.4g} GB/s", device.bandwidth->value * 1e-9), device.bandwidth->source}};
    for (const auto& [type, peak] : device.peaks)
      ceilings.push_back({type, fmt::format("{:.4g} TFLOP/s", peak.value * 1e-12), peak.source});
    html += plot + table_html(ceilings);
  }
  return html.empty() ? html : "<h2>Roofline</h2>\n" + html;
}

Table backend_table(const Run& run) {
  Table table{{"backend", "version", "device", "architecture", "driver"}};
  for (const BackendRecord& backend : run.backends) {
    const auto device = std::ranges::find(run.devices, backend.device, &Device::name);
    if (device != run.devices.end())
      table.push_back({backend.name, backend.version, device->name, device->arch, device->driver});
  }
  return table;
}

Table result_table(const Run& run) {
  Table table{{"status", "backend", "case", "verdict", "profile", "rows compared", "bound"}};
  for (const Result& r : run.results) {
    table.push_back({std::string(name_of(r.status)), subject_of(r), r.case_line,
                     std::string(r.verdict ? name_of(*r.verdict) : ""), r.profile,
                     fmt::format("{} of {}", r.rows_checked, r.rows),
                     r.bound_width ? fmt::format("{:.1f}%", 100 * *r.bound_width) : ""});
  }
  return table;
}

}  // namespace

std::string report_html(const Run& run) {
  const bool good =
      run.complete && run.unmet.empty() && count_failures(run) == 0 && count_status(run, Status::Pass) > 0;
  std::string html(kHead);
  html += fmt::format(
      "<h1 class=\"{}\">{}</h1>\n<p class=\"note\">moecheck {} on {}, {}<br><code>{}</code></p>\n<ul>\n",
      good ? "good" : "bad", escape_markup(headline(run)), escape_markup(run.version),
      escape_markup(run.host), escape_markup(run.started), escape_markup(run.command));
  for (const std::string& remark : remarks(run)) html += fmt::format("<li>{}</li>\n", escape_markup(remark));
  html += "</ul>\n" + section("Passes by verdict, and other outcomes", verdict_table(run)) +
          failures_html(run) + rooflines_html(run) + section("Times", timing_table(run)) +
          section("Not checked", unchecked_table(run)) + section("Backends", backend_table(run));
  return html + "<details><summary>Every result</summary>\n" + table_html(result_table(run)) +
         "</details>\n</body></html>\n";
}

}  // namespace moecheck
