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

std::vector<std::string> fault_row(const Mutant& mutant) {
  std::vector<std::string> row{std::string(mutant.fault->name), std::string(mutant.fault->stage)};
  if (mutant.proof) {
    row.insert(row.end(), {mutant.suite, caught_by(*mutant.proof)});
  } else {
    row.insert(row.end(),
               {"MISSED", mutant.cases_run == 0 ? "no case ran" : "passed " + with_commas(mutant.cases_run)});
  }
  return row;
}

std::string fault_table(const Scorecard& card) {
  std::vector<std::vector<std::string>> rows{{"fault", "stage", "suite", "verdict"}};
  std::ranges::transform(card.mutations.faults, std::back_inserter(rows), fault_row);
  return text_table(rows);
}

std::string total_line(const Scorecard& card) {
  std::vector<std::string> by_suite;
  for (const std::string& suite : card.suites) {
    if (const int64_t count = std::ranges::count(card.mutations.faults, suite, &Mutant::suite); count > 0)
      by_suite.push_back(fmt::format("{} by {}", count, suite));
  }
  return fmt::format("{} of {} caught  {}\n", card.caught(), card.mutations.faults.size(),
                     join(by_suite, ", "));
}

std::string result_text(std::string_view heading, const Result& result) {
  return fmt::format("{}\n  {}\n  {}\n\n", heading, result.message(),
                     shell_command({"moecheck", "check", "--backend", "faulty", "--tactic", result.tactic,
                                    result.case_line}));
}

Json result_json(const Result& result) {
  return {{"tactic", result.tactic},
          {"case", result.case_line},
          {"status", name_of(result.status())},
          {"verdict", result.outcome.verdict() ? Json(name_of(*result.outcome.verdict())) : Json()},
          {"message", result.message()}};
}

Json fault_json(const Mutant& mutant) {
  return {{"name", mutant.fault->name},
          {"stage", mutant.fault->stage},
          {"description", mutant.fault->description},
          {"caught", mutant.proof.has_value()},
          {"cases_run", mutant.cases_run},
          {"suite", mutant.proof ? Json(mutant.suite) : Json()},
          {"result", mutant.proof ? result_json(*mutant.proof) : Json()}};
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
  text += fault_table(card) + "\n" + total_line(card);
  if (!troubles.empty()) text += counted(std::ssize(troubles), "unexpected result") + ": see above.\n";
  return plain_text(text);
}

std::string scorecard_json(const Scorecard& card) {
  Json::array_t faults;
  Json::array_t troubles;
  std::ranges::transform(card.mutations.faults, std::back_inserter(faults), fault_json);
  std::ranges::transform(card.mutations.troubles, std::back_inserter(troubles), result_json);
  const Json json{{"format", kSelftestFormat}, {"version", version()}, {"suites", card.suites},
                  {"caught", card.caught()},   {"faults", faults},     {"unexpected", troubles}};
  return to_json_text(json, true) + "\n";
}

}  // namespace moecheck
