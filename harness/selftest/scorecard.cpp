#include "harness/selftest/scorecard.h"

#include <fmt/core.h>

#include <algorithm>

#include "cases/files/json.h"
#include "harness/version.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr int64_t kSelftestFormat = 1;
constexpr size_t kMostTroublesShown = 10;

std::string caught_by(const Result& proof) {
  return std::string(proof.outcome.verdict() ? name_of(*proof.outcome.verdict()) : name_of(proof.status()));
}

std::vector<std::string> fault_row(const Mutant& mutant, const UpstreamFindings& upstream) {
  std::vector<std::string> row{std::string(mutant.fault->name), std::string(mutant.fault->stage)};
  if (mutant.proof) {
    row.insert(row.end(), {mutant.suite, caught_by(*mutant.proof)});
  } else {
    row.insert(row.end(),
               {"MISSED", mutant.cases_run == 0 ? "no case ran" : "passed " + with_commas(mutant.cases_run)});
  }
  for (const UpstreamFinding& finding : upstream)
    row.push_back(finding.reach == Reach::Unexercised ? "-" : kReachNames.name(finding.reach));
  return row;
}

std::string fault_table(const Scorecard& card) {
  std::vector<std::vector<std::string>> rows{{"fault", "stage", "suite", "verdict"}};
  rows[0].insert(rows[0].end(), kLibraryNames.names.begin(), kLibraryNames.names.end());
  for (size_t i = 0; i < card.upstream.size(); ++i)
    rows.push_back(fault_row(card.mutations.faults[i], card.upstream[i]));
  return text_table(rows);
}

int64_t count_reach(const Scorecard& card, size_t library, Reach reach) {
  return std::ranges::count(card.upstream, reach,
                            [&](const UpstreamFindings& all) { return all.at(library).reach; });
}

std::string totals_table(const Scorecard& card) {
  const auto of_all = [&](int64_t count) {
    return fmt::format("{} of {} caught", count, card.mutations.faults.size());
  };
  std::vector<std::string> by_suite;
  for (const std::string& suite : card.suites) {
    if (const int64_t count = std::ranges::count(card.mutations.faults, suite, &Mutant::suite); count > 0)
      by_suite.push_back(fmt::format("{} by {}", count, suite));
  }
  std::vector<std::vector<std::string>> rows{{"moecheck", of_all(card.caught()), join(by_suite, ", ")}};
  for (size_t library = 0; library < kLibraryNames.names.size(); ++library) {
    rows.push_back({std::string(kLibraryNames.names.at(library)),
                    of_all(count_reach(card, library, Reach::Caught)),
                    fmt::format("{} tolerated, {} unexercised", count_reach(card, library, Reach::Tolerated),
                                count_reach(card, library, Reach::Unexercised))});
  }
  return text_table(rows);
}

std::string result_text(std::string_view heading, const Result& result) {
  return fmt::format("{}\n  {}\n  {}\n\n", heading, result.message(),
                     shell_command({"moecheck", "check", "--backend", "faulty", "--tactic", result.tactic,
                                    result.case_line}));
}

Json text_json(std::string_view text) { return {std::string(text)}; }

Json result_json(const Result& result) {
  return {Json::Object{
      {"tactic", text_json(result.tactic)},
      {"case", text_json(result.case_line)},
      {"status", text_json(name_of(result.status()))},
      {"verdict", result.outcome.verdict() ? text_json(name_of(*result.outcome.verdict())) : Json()},
      {"message", text_json(result.message())}}};
}

Json fault_json(const Mutant& mutant, const UpstreamFindings& findings) {
  Json::Object upstream;
  for (size_t library = 0; library < findings.size(); ++library) {
    const UpstreamFinding& finding = findings.at(library);
    upstream.push_back({std::string(kLibraryNames.names.at(library)),
                        {Json::Object{{"outcome", text_json(kReachNames.name(finding.reach))},
                                      {"test", text_json(finding.test)},
                                      {"case", text_json(finding.case_line)}}}});
  }
  return {Json::Object{{"name", text_json(mutant.fault->name)},
                       {"stage", text_json(mutant.fault->stage)},
                       {"description", text_json(mutant.fault->description)},
                       {"caught", {mutant.proof.has_value()}},
                       {"cases_run", {mutant.cases_run}},
                       {"suite", mutant.proof ? text_json(mutant.suite) : Json()},
                       {"result", mutant.proof ? result_json(*mutant.proof) : Json()},
                       {"upstream", {upstream}}}};
}

}  // namespace

int64_t Scorecard::caught() const {
  return std::ranges::count_if(mutations.faults,
                               [](const Mutant& mutant) { return mutant.proof.has_value(); });
}

std::string scorecard_text(const Scorecard& card, bool verbose) {
  std::string text;
  for (const Mutant& mutant : card.mutations.faults) {
    if (verbose && mutant.proof)
      text +=
          result_text(fmt::format("{}: {}", mutant.fault->name, mutant.fault->description), *mutant.proof);
  }
  const std::span<const Result> troubles = card.mutations.troubles;
  for (const Result& trouble : troubles.first(std::min(troubles.size(), kMostTroublesShown)))
    text +=
        result_text(fmt::format("UNEXPECTED {} of {}", name_of(trouble.status()), trouble.tactic), trouble);
  text +=
      fault_table(card) + "\n" + totals_table(card) +
      "\nThe libraries' columns model their layer tests. A fault is tolerated if it changes the output and "
      "the\n"
      "test passes, and unexercised (-) if the test's inputs never trigger it. Neither counts as caught.\n";
  if (!troubles.empty()) text += counted(std::ssize(troubles), "unexpected result") + ": see above.\n";
  return plain_text(text);
}

std::string scorecard_json(const Scorecard& card) {
  Json::Array suites;
  Json::Array faults;
  Json::Array troubles;
  std::ranges::transform(card.suites, std::back_inserter(suites), text_json);
  std::ranges::transform(card.mutations.faults, card.upstream, std::back_inserter(faults), fault_json);
  std::ranges::transform(card.mutations.troubles, std::back_inserter(troubles), result_json);
  return to_json_text({Json::Object{{"format", {kSelftestFormat}},
                                    {"version", text_json(version())},
                                    {"suites", {suites}},
                                    {"caught", {card.caught()}},
                                    {"faults", {faults}},
                                    {"unexpected", {troubles}}}},
                      true) +
         "\n";
}

}  // namespace moecheck
