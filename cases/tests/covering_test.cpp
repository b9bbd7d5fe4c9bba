#include "cases/covering.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "cases/suite.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

using ::testing::HasSubstr;

// A line with these values and nothing else, if there can be one.
std::optional<CaseLine> line_with(const Cover& cover, const std::vector<std::string>& values) {
  for (const std::string& data : cover.data) {
    std::vector<std::string> parts{"data=" + data, cover.base};
    parts.insert(parts.end(), values.begin(), values.end());
    try {
      CaseLine line = compose_case_line(parts);
      if (std::all_of(values.begin() + 1, values.end(),
                      [&](const std::string& words) { return has_words(line, words); }))
        return line;
    } catch (const InputError&) {
      continue;
    }
  }
  return std::nullopt;
}

// Returns the lines that have more than a scheme and one value.
std::vector<CaseLine> expect_each_value_alone(const std::string& name, const Cover& cover,
                                              std::vector<CaseLine> lines) {
  std::set<std::string> listed;
  std::set<std::string> lone;
  for (const CaseLine& line : lines) listed.insert(to_string(line));
  for (const auto& axis : std::span(cover.axes).subspan(1)) {
    for (const std::string& value : axis) {
      for (const std::string& scheme : cover.axes.front()) {
        if (const std::optional<CaseLine> alone = line_with(cover, {scheme, value})) {
          EXPECT_TRUE(listed.contains(*lone.insert(to_string(*alone)).first))
              << name << " lacks " << scheme << " with only " << value;
        }
      }
    }
  }
  std::erase_if(lines, [&](const CaseLine& line) { return lone.contains(to_string(line)); });
  return lines;
}

void expect_every_pair(const std::string& name, const Cover& cover, const std::vector<CaseLine>& all) {
  const std::vector<CaseLine> lines = expect_each_value_alone(name, cover, all);
  std::map<std::string, std::set<size_t>> holders;
  for (const auto& axis : std::span(cover.axes).subspan(1)) {
    for (const std::string& value : std::span(axis).subspan(1)) {
      for (size_t i = 0; i < lines.size(); ++i) {
        if (has_words(lines[i], value)) holders[value].insert(i);
      }
    }
  }
  for (size_t first = 1; first < cover.axes.size(); ++first) {
    for (size_t second = first + 1; second < cover.axes.size(); ++second) {
      for (const std::string& a : std::span(cover.axes[first]).subspan(1)) {
        for (const std::string& b : std::span(cover.axes[second]).subspan(1)) {
          if (std::ranges::any_of(holders[a], [&](size_t i) { return holders[b].contains(i); })) continue;
          // A scheme may bring one of the two by itself.
          std::vector<CaseLine> possible;
          for (const std::string& scheme : cover.axes.front()) {
            if (const auto line = line_with(cover, {scheme, a, b})) possible.push_back(*line);
          }
          EXPECT_TRUE(possible.empty() || std::ranges::find_first_of(all, possible) != all.end())
              << name << " has no case with " << a << " and " << b;
        }
      }
    }
  }
}

TEST(Covering, NoPairOfASuiteIsEmpty) {
  for (const char* name : {"smoke", "nightly", "ranks"}) {
    const Suite suite = load_suite(name);
    const auto pairs = std::ranges::find(suite.groups, "pairs", &SuiteGroup::name);
    ASSERT_NE(pairs, suite.groups.end());
    const Cover& cover = pairs->cover.value();
    ASSERT_EQ(cover.axes.size(), 4);
    std::set<std::string_view> schemes;
    for (const CaseLine& line : pairs->cases) schemes.insert(line.scheme.name);
    EXPECT_EQ(schemes.size(), standard_scheme_names().size()) << name;
    expect_every_pair(name, cover, suite.cases());
  }
}

TEST(Covering, SmokeProbesEveryStageOfEveryScheme) {
  const std::vector<std::string> standard = standard_scheme_names();
  std::set<std::pair<std::string_view, Data>> probed;
  for (const CaseLine& line : load_suite("smoke").cases()) {
    if (is_probe(line.data) && std::ranges::count(standard, line.scheme.name) != 0)
      probed.emplace(line.scheme.name, line.data);
  }
  // The two 16-bit schemes have no scales to probe.
  EXPECT_EQ(probed.size(), 12 * standard.size() - 4);
}

// A kernel that takes only plain layers may compile for each.
TEST(Covering, SmokeHasFewShapesOfWeights) {
  std::map<std::string_view, std::set<std::array<int64_t, 3>>> shapes;
  for (const CaseLine& line : load_suite("smoke").cases()) {
    const bool is_plain =
        line.route == RouteFrom::Given && line.tp.size * line.ep.size == 1 && line.activation.gated;
    if (line.op == Op::MoeLayer && is_plain)
      shapes[line.scheme.name].insert({line.experts, line.hidden, line.intermediate});
  }
  for (const auto& [scheme, own] : shapes) EXPECT_LE(own.size(), 13) << scheme;
}

TEST(Covering, ASuiteFileCanHaveOne) {
  const auto suite_of = [](const std::string& axes) {
    return parse_suite(
        R"({"format": 1, "groups": [{"properties": "cheap", "cover": {"base": "hidden=40", "axes": )" + axes +
            "}}]}",
        "mine.json");
  };
  const Suite suite = suite_of(
      R"({"scheme": ["bf16", "mxfp4"], "bias": ["", "expert_bias=true"], "batch": {"tokens": [16, 1]}})");
  std::vector<std::string> lines;
  for (const CaseLine& line : suite.cases())
    lines.push_back(fmt::format("{} {} {} {}", line.scheme.name, line.hidden, line.expert_bias, line.tokens));
  EXPECT_THAT(lines, ::testing::UnorderedElementsAre("bf16 40 false 16", "bf16 40 false 1", "bf16 40 true 16",
                                                     "bf16 40 true 1", "mxfp4 64 false 16",
                                                     "mxfp4 64 false 1", "mxfp4 64 true 16"));
  EXPECT_EQ(suite.groups.front().properties, Properties::Cheap);
  EXPECT_THAT([&] { suite_of(R"({"scheme": ["bf16"], "option": ["", "zero_points=true"]})"); },
              ::testing::ThrowsMessage<InputError>(HasSubstr("no line can have 'zero_points=true'")));
  EXPECT_THAT([&] { suite_of(R"({"scheme": ["bf16", "bf61"], "option": [""]})"); },
              ::testing::ThrowsMessage<InputError>(HasSubstr("bf61")));
}

}  // namespace
}  // namespace moecheck
