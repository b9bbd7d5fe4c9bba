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
constexpr double kFewestMutationsCaught = 0.98;

std::string caught_by(const Result& proof) {
  return std::string(proof.outcome.verdict() ? name_of(*proof.outcome.verdict()) : name_of(proof.status()));
}

bool is_mutation(const Mutant& mutant) { return mutant.fault->stage == "mutation"; }

// The mutants of one fault.
struct FaultTally {
  std::span<const Mutant> mutants;

  const faulty::Fault& fault() const { return *mutants.front().fault; }
  bool caught() const {
    return std::ranges::all_of(mutants, [](const Mutant& mutant) { return mutant.proof.has_value(); });
  }
};

std::vector<FaultTally> named_faults(const Scorecard& card) {
  std::vector<FaultTally> tallies;
  for (std::span<const Mutant> rest = card.mutations.faults; !rest.empty();) {
    const auto mutants = rest.first(std::ranges::count(rest, rest.front().fault, &Mutant::fault));
    if (!is_mutation(mutants.front())) tallies.push_back({mutants});
    rest = rest.subspan(mutants.size());
  }
  return tallies;
}

// The last of the suites that the fault needed.
std::string suite_of(const Scorecard& card, const FaultTally& tally) {
  return std::ranges::max(tally.mutants, {},
                          [&](const Mutant& mutant) { return std::ranges::find(card.suites, mutant.suite); })
      .suite;
}

std::vector<std::string> fault_row(const Scorecard& card, const FaultTally& tally) {
  std::vector<std::string> row{std::string(tally.fault().name), std::string(tally.fault().stage)};
  const Mutant& first = tally.mutants.front();
  if (tally.caught()) {
    const std::string schemes =
        first.scheme.empty() ? "" : ", in " + counted(std::ssize(tally.mutants), "scheme");
    row.insert(row.end(), {suite_of(card, tally), caught_by(*first.proof) + schemes});
    return row;
  }
  std::vector<std::string> missed;
  for (const Mutant& mutant : tally.mutants) {
    if (!mutant.proof && !mutant.scheme.empty()) missed.push_back(mutant.scheme);
  }
  const std::string tried = first.cases_run == 0 ? "no case ran" : "passed " + with_commas(first.cases_run);
  row.insert(row.end(), {"MISSED", missed.empty() ? tried : "in " + join(missed, ", ")});
  return row;
}

std::string fault_table(const Scorecard& card) {
  std::vector<std::vector<std::string>> rows{{"fault", "stage", "suite", "verdict"}};
  for (const FaultTally& tally : named_faults(card)) rows.push_back(fault_row(card, tally));
  return text_table(rows);
}

std::string total_line(const Scorecard& card) {
  const std::vector<FaultTally> tallies = named_faults(card);
  std::vector<std::string> by_suite;
  for (const std::string& suite : card.suites) {
    const int64_t count = std::ranges::count_if(
        tallies, [&](const FaultTally& tally) { return tally.caught() && suite_of(card, tally) == suite; });
    if (count > 0) by_suite.push_back(fmt::format("{} by {}", count, suite));
  }
  return fmt::format("{} of {} caught  {}\n", card.caught(), tallies.size(), join(by_suite, ", "));
}

struct Share {
  int64_t part = 0;
  int64_t whole = 0;

  void add(bool counts) {
    part += counts ? 1 : 0;
    ++whole;
  }
  double value() const { return static_cast<double>(part) / static_cast<double>(whole); }
  std::string text() const { return fmt::format("{} of {} ({:.1f}%)", part, whole, 100 * value()); }
};

Share mutations_caught(const Scorecard& card) {
  Share share;
  for (const Mutant& mutant : card.mutations.faults) {
    if (is_mutation(mutant)) share.add(mutant.proof.has_value());
  }
  return share;
}

std::string mutation_lines(const Scorecard& card) {
  const Share share = mutations_caught(card);
  if (share.whole == 0) return "";
  std::string text = "Mutations, each in each scheme: " + share.text() + " caught\n";
  for (const Mutant& mutant : card.mutations.faults) {
    if (is_mutation(mutant) && !mutant.proof)
      text += fmt::format("  missed {} in {}\n", mutant.fault->name, mutant.scheme);
  }
  return text;
}

std::string stage_lines(const Scorecard& card, bool verbose) {
  Share right;
  Share alone;
  std::string wrong;
  for (const Mutant& mutant : card.mutations.faults) {
    if (!mutant.named) continue;
    const bool is_right = includes(*mutant.named, mutant.fault->culprit);
    right.add(is_right);
    alone.add(is_right && is_one_stage(*mutant.named));
    if (!is_right && verbose)
      wrong += fmt::format("  {} in {} was taken for {}\n", mutant.fault->name, mutant.proof->scheme,
                           name_of(*mutant.named));
  }
  if (right.whole == 0) return "";
  return fmt::format("The right stage was named for {}, and by itself for {}\n{}", right.text(), alone.text(),
                     wrong);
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
          {"scheme", mutant.scheme.empty() ? Json() : Json(mutant.scheme)},
          {"named", mutant.named ? Json(name_of(*mutant.named)) : Json()},
          {"caught", mutant.proof.has_value()},
          {"cases_run", mutant.cases_run},
          {"suite", mutant.proof ? Json(mutant.suite) : Json()},
          {"result", mutant.proof ? result_json(*mutant.proof) : Json()}};
}

}  // namespace

int64_t Scorecard::caught() const { return std::ranges::count_if(named_faults(*this), &FaultTally::caught); }

int64_t Scorecard::tried() const { return std::ssize(named_faults(*this)); }

bool Scorecard::catches_enough_mutations() const {
  const Share share = mutations_caught(*this);
  return share.whole == 0 || share.value() >= kFewestMutationsCaught;
}

std::string scorecard_text(const Scorecard& card, bool verbose) {
  std::string text;
  for (const Mutant& mutant : card.mutations.faults) {
    if (verbose && mutant.proof && !is_mutation(mutant))
      text +=
          result_text(fmt::format("{}: {}", mutant.fault->name, mutant.fault->description), *mutant.proof);
  }
  const std::span<const Result> troubles = card.mutations.troubles;
  for (const Result& trouble : troubles.first(std::min(troubles.size(), kMostTroublesShown)))
    text +=
        result_text(fmt::format("UNEXPECTED {} of {}", name_of(trouble.status()), trouble.tactic), trouble);
  text += fault_table(card) + "\n" + stage_lines(card, verbose) + mutation_lines(card) + total_line(card);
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
