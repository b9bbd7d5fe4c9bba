#include "reports/compare/comparison_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "reports/case_names.h"
#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr size_t kMostTimesListed = 200;
constexpr size_t kOthersPerTimes = 10;  // the other lists get a tenth as many rows

constexpr std::string_view kHowToRead =
    "B/A is B's time over A's, so above 1 A is faster. A ratio whose interval holds 1 is within noise.";
constexpr std::string_view kNothingInCommon =
    "Nothing was compared: no case line ran on both sides on one model of device.";

enum class CellKind : uint8_t { Words, Number, Quoted };  // Quoted: text from the files

template <typename Row>
struct ListColumn {
  std::string heading;
  CellKind kind = CellKind::Words;
  std::function<std::string(const Row&)> cell;
};

// A table as both formats take it.
struct Listing {
  std::string title;
  std::vector<CellKind> kinds;
  Table table;
  int64_t left_out = 0;
};

template <typename Row>
Listing listing_of(std::string title, const std::vector<ListColumn<Row>>& columns,
                   const std::vector<Row>& rows, size_t most) {
  const size_t shown = std::min(rows.size(), most);
  Listing listing{std::move(title), {}, Table(shown + 1), static_cast<int64_t>(rows.size() - shown)};
  for (const ListColumn<Row>& column : columns) {
    listing.kinds.push_back(column.kind);
    listing.table[0].push_back(column.heading);
    for (size_t i = 0; i < shown; ++i) listing.table[i + 1].push_back(on_one_line(column.cell(rows[i])));
  }
  return listing;
}

// A ratio near 1 gets a fourth digit, so that its interval shows.
std::string ratio_text(double ratio) {
  if (ratio < 0.1) return fmt::format("{:.3g}", ratio);
  return fmt::format("{:.{}f}", ratio, ratio < 2 ? 3 : ratio < 10 ? 2 : 1);
}

std::string interval_text(const TimeRatio& ratio) {
  return ratio_text(ratio.low) + " to " + ratio_text(ratio.high);
}

std::string faster_text(const TimeRatio& ratio) {
  if (ratio.is_within_noise()) return "within noise";
  return ratio.value > 1 ? "A" : "B";
}

std::string share_text(std::optional<double> share) {
  return share ? fmt::format("{:.1f}", 100 * *share) : "-";
}

std::string state_text(const PointResult& result) {
  return result.us ? fmt::format("pass, {:.1f} µs", *result.us) : std::string(name_of(result.status));
}

using PointColumns = std::vector<ListColumn<ComparedPoint>>;
using SideOfPoint = std::optional<PointResult> ComparedPoint::*;
constexpr std::array<std::pair<const char*, SideOfPoint>, 2> kSidesOfPoint{
    {{"A", &ComparedPoint::a}, {"B", &ComparedPoint::b}}};

// A side's kernel gets a column unless the side's name already says it. The long case line comes last.
PointColumns with_names(PointColumns columns, const std::vector<ComparedPoint>& points,
                        const TwoWayComparison& comparison) {
  const bool alike = std::ranges::all_of(points, [](const ComparedPoint& point) {
    return point.a && point.b && point.a->subject == point.b->subject;
  });
  for (const auto& [letter, member] : kSidesOfPoint) {
    const SideOfPoint side = member;
    const std::string& name = side == &ComparedPoint::a ? comparison.a.name : comparison.b.name;
    if (std::ranges::any_of(points, [&](const ComparedPoint& point) {
          return point.*side && (point.*side)->subject != name;
        }))
      columns.push_back({alike ? "kernel" : fmt::format("{}'s kernel", letter), CellKind::Quoted,
                         [side](const ComparedPoint& point) { return (point.*side)->subject; }});
    if (alike) break;
  }
  columns.push_back(
      {"case", CellKind::Quoted, [](const ComparedPoint& point) { return short_case(point.case_line); }});
  return columns;
}

PointColumns time_columns() {
  using enum CellKind;
  using Point = const ComparedPoint&;
  return {{"A µs", Number, [](Point point) { return fmt::format("{:.1f}", *point.a->us); }},
          {"B µs", Number, [](Point point) { return fmt::format("{:.1f}", *point.b->us); }},
          {"B/A", Number, [](Point point) { return ratio_text(point.ratio.value); }},
          {"95% interval", Words, [](Point point) { return interval_text(point.ratio); }},
          {"faster", Words, [](Point point) { return faster_text(point.ratio); }},
          {"% of roofline: A", Number, [](Point point) { return share_text(point.a->share); }},
          {"B", Number, [](Point point) { return share_text(point.b->share); }}};
}

std::vector<ListColumn<MeanRatio>> mean_columns() {
  using enum CellKind;
  using Mean = const MeanRatio&;
  return {{"over", Quoted, [](Mean mean) { return mean.part.empty() ? "all" : mean.part; }},
          {"points", Number, [](Mean mean) { return with_commas(mean.points); }},
          {"B/A", Number, [](Mean mean) { return ratio_text(mean.ratio.value); }},
          {"95% interval", Words, [](Mean mean) { return interval_text(mean.ratio); }},
          {"faster", Words, [](Mean mean) { return faster_text(mean.ratio); }},
          {"% of roofline: A", Number, [](Mean mean) { return share_text(mean.a_share); }},
          {"B", Number, [](Mean mean) { return share_text(mean.b_share); }}};
}

std::vector<Listing> listings_of(const DeviceComparison& device, const TwoWayComparison& comparison,
                                 size_t most_times) {
  std::vector<Listing> listings;
  const auto add = [&](std::string_view title, const PointColumns& columns,
                       const std::vector<ComparedPoint>& points, size_t most) {
    if (!points.empty())
      listings.push_back(listing_of(fmt::format("{} ({})", title, with_commas(std::ssize(points))),
                                    with_names(columns, points, comparison), points, most));
  };
  const ListColumn<ComparedPoint> a{"A", CellKind::Words,
                                    [](const ComparedPoint& point) { return state_text(*point.a); }};
  const ListColumn<ComparedPoint> b{"B", CellKind::Words,
                                    [](const ComparedPoint& point) { return state_text(*point.b); }};
  const size_t most_others = most_times / kOthersPerTimes;
  add("Times", time_columns(), device.timed, most_times);
  if (!device.means.empty())
    listings.push_back(listing_of("Geometric means", mean_columns(), device.means, most_times));
  add("Status differs, or both fail", {a, b}, device.other_status, most_others);
  add("Times that cannot be compared", {a, b, {"why", CellKind::Words, &ComparedPoint::refusal}},
      device.refused, most_others);
  add("Only in A", {a}, device.only_a, most_others);
  add("Only in B", {b}, device.only_b, most_others);
  return listings;
}

bool has_times(const TwoWayComparison& comparison) {
  return std::ranges::any_of(comparison.devices,
                             [](const DeviceComparison& device) { return !device.timed.empty(); });
}

// Markdown's dialects disagree on an escaped bar inside a code span, so a broken bar stands in for it.
std::string quoted_cell(const std::string& text) {
  std::string cell;
  for (const char c : code_span(text)) cell += c == '|' ? "¦" : std::string(1, c);
  return cell;
}

std::string listing_markdown(const Listing& listing) {
  std::string text = fmt::format("\n**{}**\n\n| {} |\n|", listing.title, fmt::join(listing.table[0], " | "));
  for (const CellKind kind : listing.kinds) text += kind == CellKind::Number ? "--:|" : "---|";
  for (size_t row = 1; row < listing.table.size(); ++row) {
    text += "\n|";
    for (size_t i = 0; i < listing.kinds.size(); ++i) {
      const std::string& cell = listing.table[row][i];
      text += " " + (listing.kinds[i] == CellKind::Quoted ? quoted_cell(cell) : cell) + " |";
    }
  }
  if (listing.left_out > 0)
    text += fmt::format("\n\nand {} more, which `moecheck compare --verbose` prints",
                        with_commas(listing.left_out));
  return text + "\n";
}

std::string markdown_with_rows(const TwoWayComparison& comparison, size_t most_times) {
  std::string text = "### moecheck compare\n\n";
  for (const auto& [letter, side] : {std::pair('A', &comparison.a), std::pair('B', &comparison.b)}) {
    text += fmt::format("- **{}** is {}\n", letter, code_span(side->name));
    for (const std::string& source : side->sources) text += "  - " + code_span(source) + "\n";
  }
  for (const ComparisonNote& note : comparison.notes)
    text += fmt::format("- {}{}{}.\n", code_span(note.subject), note.subject.empty() ? "" : ": ", note.what);
  if (has_times(comparison)) text += fmt::format("\n{}\n", kHowToRead);
  if (!comparison.has_common_point()) text += fmt::format("\n**{}**\n", kNothingInCommon);
  for (const DeviceComparison& device : comparison.devices) {
    text += fmt::format("\n#### On {}\n\n{}\n", code_span(device.device), conclusion_of(device));
    for (const Listing& listing : listings_of(device, comparison, most_times))
      text += listing_markdown(listing);
  }
  return text;
}

std::string speed_sentences(const MeanRatio& mean) {
  const TimeRatio& ratio = mean.ratio;
  const bool a_wins = ratio.value > 1;
  const std::string verdict =
      ratio.is_within_noise()
          ? "A and B are within noise of each other"
          : fmt::format("{} is {} times as fast as {}", a_wins ? 'A' : 'B',
                        ratio_text(a_wins ? ratio.value : 1 / ratio.value), a_wins ? 'B' : 'A');
  return fmt::format("{}, in the geometric mean of {}. A is faster at {}, B at {}, and neither at {}.",
                     verdict, counted(mean.points, "point"), with_commas(mean.a_faster),
                     with_commas(mean.b_faster), with_commas(mean.points - mean.a_faster - mean.b_faster));
}

}  // namespace

std::string conclusion_of(const DeviceComparison& device) {
  std::string text = device.means.empty() ? "No times were compared." : speed_sentences(device.means.front());
  const auto add = [&](std::string_view what, int64_t count) {
    if (count > 0) text += fmt::format(" {}: {}.", what, with_commas(count));
  };
  const auto count_failures = [&](bool in_a, bool in_b) {
    return std::ranges::count_if(device.other_status, [&](const ComparedPoint& point) {
      return is_failure(point.a->status) == in_a && is_failure(point.b->status) == in_b;
    });
  };
  add("A fails and B does not", count_failures(true, false));
  add("B fails and A does not", count_failures(false, true));
  add("Both fail", count_failures(true, true));
  add("Unsupported or skipped on one side", count_failures(false, false));
  add("Both pass, untimed", device.untimed_passes);
  add("Times that cannot be compared", std::ssize(device.refused));
  add("Only in A", std::ssize(device.only_a));
  add("Only in B", std::ssize(device.only_b));
  return text;
}

std::string comparison_text(const TwoWayComparison& comparison, bool all) {
  std::string text;
  for (const auto& [letter, side] : {std::pair('A', &comparison.a), std::pair('B', &comparison.b)}) {
    text += fmt::format("{}  {}\n", letter, on_one_line(side->name));
    for (const std::string& source : side->sources) text += "     " + on_one_line(source) + "\n";
  }
  for (const DeviceComparison& device : comparison.devices) {
    text += fmt::format("\nOn {}\n", on_one_line(device.device));
    for (const Listing& listing : listings_of(device, comparison, all ? SIZE_MAX : kMostTimesListed)) {
      text += fmt::format("\n{}\n{}", listing.title, text_table(listing.table));
      if (listing.left_out > 0)
        text += fmt::format("and {} more, which --verbose prints\n", with_commas(listing.left_out));
    }
  }
  text += "\n";
  if (has_times(comparison)) text += fmt::format("{}\n", kHowToRead);
  for (const ComparisonNote& note : comparison.notes)
    text += fmt::format("{}{}{}.\n", on_one_line(note.subject), note.subject.empty() ? "" : ": ", note.what);
  for (const DeviceComparison& device : comparison.devices)
    text += fmt::format("{}: {}\n", on_one_line(device.device), conclusion_of(device));
  return comparison.has_common_point() ? text : fmt::format("{}{}\n", text, kNothingInCommon);
}

std::string comparison_markdown(const TwoWayComparison& comparison) {
  for (size_t most_times = kMostTimesListed;; most_times /= 2) {
    std::string text = markdown_with_rows(comparison, most_times);
    if (text.size() <= kLongestMarkdown) return text;
    // Whole lines only, so that no code span is left open.
    if (most_times == 0) return text.substr(0, text.rfind('\n', kLongestMarkdown - 20)) + "\n\n[cut]\n";
  }
}

}  // namespace moecheck
