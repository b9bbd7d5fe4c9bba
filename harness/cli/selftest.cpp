#include "harness/cli/selftest.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "cases/files/atomic_file.h"
#include "harness/selftest/scorecard.h"
#include "harness/store/set_aside.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

bool answers_to(const faulty::Fault& fault, std::string_view name) {
  return same_name(name, fault.name) || same_name(name, fault.stage) || same_name(name, "all");
}

std::vector<const faulty::Fault*> choose_faults(const std::vector<std::string>& names) {
  const std::vector<faulty::Fault>& all = faulty::all_faults();
  for (const std::string& name : names) {
    if (std::ranges::none_of(all, [&](const faulty::Fault& fault) { return answers_to(fault, name); }))
      find_by_name(all, name, "fault");  // refuses it
  }
  std::vector<const faulty::Fault*> chosen;
  for (const faulty::Fault& fault : all) {
    const auto picks = [&](const std::string& name) { return answers_to(fault, name); };
    if (names.empty() ? fault.stage != "invented" : std::ranges::any_of(names, picks))
      chosen.push_back(&fault);
  }
  return chosen;
}

std::filesystem::path make_room_for_scorecard(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) refuse("cannot make the folder '{}': {}", folder.string(), error.message());
  set_aside(folder / "selftest.json");
  return folder / "selftest.json";
}

}  // namespace

ExitCode run_selftest(const SelftestOptions& options) {
  std::vector<const faulty::Fault*> faults = choose_faults(options.faults);
  if (options.at_least > std::ssize(faults))
    refuse("--at-least {} cannot be met, since only {} faults are tried", *options.at_least, faults.size());
  const std::filesystem::path file = options.out.empty() ? "" : make_room_for_scorecard(options.out);

  Scorecard card{.suites = options.suites};
  if (card.suites.empty() && options.mutations) card.suites = {"smoke"};
  if (card.suites.empty()) card.suites = {"smoke", "dispatch", "ranks", "bringup", "nightly", "large"};
  if (options.mutations) {
    for (const faulty::Fault& fault : faulty::mutations()) faults.push_back(&fault);
  }
  card.mutations = run_mutants(faults, card.suites, {.schemes = options.schemes, .seed = options.seed});

  std::fputs(scorecard_text(card, options.verbose).c_str(), stdout);
  if (!file.empty()) write_file_atomically(file, scorecard_json(card));
  return card.caught() >= options.at_least.value_or(card.tried()) && card.catches_enough_mutations() &&
                 card.mutations.troubles.empty()
             ? ExitCode::Passed
             : ExitCode::Failed;
}

}  // namespace moecheck
