#include "harness/cli/fuzz.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "harness/fuzz/campaign.h"
#include "reference/core/error.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr double kDefaultFuzzSeconds = 60;

// Otherwise a mistake in them would only make every draw come to nothing.
void check_fuzz_options(const Selection& selection) {
  for (const std::string& scheme : selection.schemes) find_scheme(scheme);
  for (int64_t index = 0; index < 500; ++index) {
    if (random_line({selection.schemes, selection.keys, {}, selection.ranks.value_or(0)}, 0, index)) return;
  }
  with_keys(parse_case_line(selection.schemes.empty() ? "bf16" : selection.schemes.front()), selection.keys);
  refuse("no random case goes with --set '{}'", selection.keys);
}

}  // namespace

ExitCode run_fuzz(const RunRequest& options, const FuzzLimits& limits) {
  check_fuzz_options(options.selection);
  const std::chrono::duration<double> allowed(
      limits.seconds.value_or(limits.cases ? HUGE_VAL : kDefaultFuzzSeconds));
  const int64_t most_cases = limits.cases.value_or(INT64_MAX);
  Run run(options, Purpose::Fuzz, "", fmt::format("{} {}", allowed.count(), most_cases));
  if (run.log().run().complete) return run.log().finish();  // resumed, with nothing left to do

  std::vector<Campaign> campaigns;
  for (BackendUnderTest& tested : run.backends()) campaigns.emplace_back(run, tested, options, most_cases);
  const auto all_done = [&] { return std::ranges::all_of(campaigns, &Campaign::is_done); };
  if (!campaigns.empty() && all_done()) run.log().excuse_idleness();

  const auto start = std::chrono::steady_clock::now();
  while (!all_done() && std::chrono::steady_clock::now() - start < allowed && !run.must_stop()) {
    for (Campaign& campaign : campaigns) {
      if (!campaign.is_done()) campaign.advance();
    }
  }
  for (const Campaign& campaign : campaigns) {
    fmt::print("{} took {} from seed {}, and refused {}\n", plain_text(campaign.backend_name()),
               counted(campaign.taken(), "random case"), run.log().run().seed,
               with_commas(campaign.refused()));
  }
  return run.log().finish();
}

}  // namespace moecheck
