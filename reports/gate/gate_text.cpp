#include "reports/gate/gate_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <span>

#include "reports/text.h"

namespace moecheck {
namespace {

constexpr size_t kMostFindingsShown = 20;  // of each kind
constexpr size_t kQuoteLabelWidth = 19;

constexpr std::array<std::string_view, 14> kTitles{"New failures",
                                                   "Changed bits",
                                                   "No longer checked",
                                                   "Checked less well",
                                                   "Slowdowns",
                                                   "Requirements not met",
                                                   "Cannot be judged",
                                                   "Times that cannot be compared",
                                                   "What changed",
                                                   "Slower, but within the noise",
                                                   "Failing as in the baseline",
                                                   "Known failures",
                                                   "Passing now",
                                                   "Speedups"};
static_assert(kTitles.size() == static_cast<size_t>(GateFinding::Kind::Speedup) + 1);

std::string heading_of(const GateSection& section) {
  return fmt::format("{} ({})", section.title, with_commas(std::ssize(section.findings)));
}

// The causes, or else the failures that a pass must not make anyone forget.
std::string outcome_details(const GateReport& report, const std::vector<GateSection>& sections) {
  const bool passed = report.outcome() == GateOutcome::Passed;
  std::string text;
  for (const GateSection& section : sections) {
    const GateFinding::Kind kind = section.findings.front()->kind;
    const bool excused = kind == GateFinding::Kind::OldFailure || kind == GateFinding::Kind::KnownFailure;
    if (passed ? excused : section.blocks) text += " " + heading_of(section) + ".";
  }
  return text;
}

std::string quotes_text(const GateFinding::Quotes& quotes, std::string_view margin) {
  std::string text;
  for (const auto& [label, quote] : quotes) {
    if (!quote.empty())
      text +=
          fmt::format("{}{:{}}{}\n", margin, label, label.empty() ? 0 : kQuoteLabelWidth, on_one_line(quote));
  }
  return text;
}

std::string heading_line(const std::string& subject, const std::string& what) {
  return subject + (subject.empty() || what.empty() ? "" : ": ") + what + "\n";
}

std::string quotes_markdown(const GateFinding::Quotes& quotes, std::string_view margin) {
  std::string text;
  for (const auto& [label, quote] : quotes) {
    if (!quote.empty())
      text += fmt::format("{}- {}{}{}\n", margin, label, label.empty() ? "" : ": ", code_span(quote));
  }
  return text;
}

// A section takes no more than `room` bytes for its findings, so one kind cannot crowd out the others.
std::string section_markdown(const GateSection& section, size_t room) {
  std::string items;
  size_t shown = 0;
  for (const GateFinding* finding :
       std::span(section.findings).first(std::min(section.findings.size(), kMostFindingsShown))) {
    const std::string item = "- " + heading_line(code_span(finding->subject), finding->what) +
                             quotes_markdown(finding->quotes, "  ");
    if (items.size() + item.size() > room) break;
    items += item;
    ++shown;
  }
  if (shown < section.findings.size())
    items += fmt::format("- and {} more, which `moecheck gate --verbose` prints\n",
                         with_commas(std::ssize(section.findings) - shown));
  const GateFinding::Kind kind = section.findings.front()->kind;
  if (section.blocks || kind == GateFinding::Kind::Change)
    return fmt::format("\n#### {}\n\n{}", heading_of(section), items);
  return fmt::format("\n<details><summary>{}</summary>\n\n{}\n</details>\n", heading_of(section), items);
}

}  // namespace

std::vector<GateSection> sections_of(const GateReport& report) {
  std::vector<GateSection> sections;
  sections.reserve(kTitles.size());
  for (size_t kind = 0; kind < kTitles.size(); ++kind)
    sections.push_back({kTitles[kind], kind < static_cast<size_t>(GateFinding::Kind::Change)});
  for (const GateFinding& finding : report.findings)
    sections[static_cast<size_t>(finding.kind)].findings.push_back(&finding);
  std::erase_if(sections, [](const GateSection& section) { return section.findings.empty(); });
  return sections;
}

std::string_view outcome_words(const GateReport& report) {
  if (report.accepted) return "accepted as the baseline";
  constexpr std::array<std::string_view, 3> kWords{"passed", "NOT PASSED", "FAILED"};
  return kWords.at(static_cast<size_t>(report.outcome()));
}

std::string gate_text(const GateReport& report, bool all) {
  const std::vector<GateSection> sections = sections_of(report);
  std::string text = quotes_text(report.runs, "");
  for (const GateSection& section : sections) {
    text += "\n" + heading_of(section) + "\n";
    const size_t shown =
        all ? section.findings.size() : std::min(section.findings.size(), kMostFindingsShown);
    for (const GateFinding* finding : std::span(section.findings).first(shown))
      text += "  " + heading_line(on_one_line(finding->subject), finding->what) +
              quotes_text(finding->quotes, "    ");
    if (shown < section.findings.size())
      text += fmt::format("  and {} more, which --verbose prints\n",
                          with_commas(std::ssize(section.findings) - shown));
  }
  text += "\n";
  for (const std::string& sentence : report.scope) text += sentence + "\n";
  return text + fmt::format("Gate: {}.{}\n", outcome_words(report), outcome_details(report, sections));
}

std::string gate_markdown(const GateReport& report) {
  constexpr size_t kRoomForHeading = 200;
  const std::vector<GateSection> sections = sections_of(report);
  std::string text = fmt::format("### moecheck gate: {}\n\n", outcome_words(report));
  if (const std::string details = outcome_details(report, sections); !details.empty())
    text += "**" + details.substr(1) + "**\n\n";
  text += quotes_markdown(report.runs, "");
  for (const std::string& sentence : report.scope) text += "- " + sentence + "\n";
  for (size_t i = 0; i < sections.size(); ++i)
    text += section_markdown(sections[i],
                             (kLongestMarkdown - text.size()) / (sections.size() - i) - kRoomForHeading);
  return text;
}

}  // namespace moecheck
