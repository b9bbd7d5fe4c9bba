#include "reports/place_text.h"

#include <fmt/format.h>

#include <cmath>

#include "reports/text.h"

namespace moecheck {
namespace {

// {0} to {2} are the pattern's numbers.
constexpr auto kPatternTexts = name_list(
    "never written", "only the signs of zeros differ", "{stage} is all zeros", "out is all zeros",
    "the wrong values are zero", "the wrong values are NaN", "the wrong values are not finite",
    "each is one step nearer to zero, as if truncated", "each is one step off", "a uniform gain of {gain}",
    "a uniform gain of -{gain}", "{row} {0} holds the result of {row} {1}", "periodic: {phases} of every {0}",
    "periodic: {phases} of every {0}", "the ragged last tile of columns, from {0}",
    "the last tile of {0} columns", "one tile of {0} columns", "the columns from {0} on", "a band of columns",
    "the last {row}", "the last {row}s, from {0} on", "expert {0} alone, in {1} of its {2} rows",
    "only rows that no expert here serves", "the experts from {0} on", "slot {0} alone",
    "the last row of an expert", "the last row of an expert, alone in a tile after its first {0}",
    "the last row of an expert's tiles of {0}", "the first row of an expert's later tiles of {0}",
    "an expert's ragged last tile of {0} rows", "an expert's rows after its first {0}",
    "token {0} holds the result of token {1} of rank {2}",
    "token {0} lacks its route to expert {1} on rank {2}", "token {0} lacks its routes to rank {1}",
    "token {0} lacks its routes to all other ranks");
static_assert(kPatternTexts.size() == stored_names(PatternKind{}).size());

std::string row_noun(const ErrorPlace& place) { return place.by_token ? "token" : "row"; }

std::string pattern_text(const Failure& failure, const ErrorPattern& pattern) {
  std::vector<int64_t> numbers = pattern.numbers;
  numbers.resize(3);
  const std::string row = row_noun(failure.place.value_or(ErrorPlace{}));
  const double gain = failure.size.gain.value_or(1);
  const std::string gain_text = fmt::format("{:.{}g}", gain, std::abs(gain - 1) < 0.05 ? 4 : 3);
  const std::string phases =
      set_text(pattern.kind == PatternKind::PeriodicColumns ? "column" : row, pattern.phases);
  return fmt::format(fmt::runtime(kPatternTexts.at(static_cast<size_t>(pattern.kind))), numbers[0],
                     numbers[1], numbers[2], fmt::arg("stage", failure.stage), fmt::arg("row", row),
                     fmt::arg("gain", gain_text), fmt::arg("phases", phases));
}

}  // namespace

std::string index_text(const std::vector<int64_t>& index) {
  return fmt::format("[{}]", fmt::join(index, ","));
}

std::string set_text(const std::string& noun, const IndexSet& set) {
  if (set.runs.empty()) return fmt::format("{} from {} to {}", counted(set.count, noun), set.first, set.last);
  std::string text = set.count == 1 ? noun : noun + "s";
  for (const auto& [first, last] : set.runs) {
    text += fmt::format("{}{}", first == set.first ? " " : ",", first);
    if (last != first) text += fmt::format("-{}", last);
  }
  return text;
}

std::string extent_text(const ErrorPlace& place) {
  return fmt::format("{} of {}, in {}, {}{}", with_commas(place.wrong),
                     counted(place.compared, place.partial ? "compared output" : "output"),
                     set_text(row_noun(place), place.rows),
                     place.experts.count > 0 ? set_text("expert", place.experts) + ", " : "",
                     set_text("column", place.columns));
}

std::string example_text(const WrongElement& element) {
  const auto value_text = [&](const WrongElement::Value& value) {
    return fmt::format("0x{:0{}x} ({})", value.code, (element.bits + 3) / 4, value.number);
  };
  return fmt::format("at {} expected {}, got {}", index_text(element.index), value_text(element.expected),
                     value_text(element.actual));
}

std::string patterns_text(const Failure& failure) {
  std::string text;
  for (const ErrorPattern& pattern : failure.patterns)
    text += (text.empty() ? "" : "; ") + pattern_text(failure, pattern);
  return text;
}

}  // namespace moecheck
