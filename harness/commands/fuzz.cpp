#include "harness/commands/fuzz.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "harness/fuzz/explorer.h"
#include "reference/core/error.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr double kDefaultFuzzSeconds = 60;

struct Campaign {
  Subject* subject;
  Explorer explorer;
  std::vector<Explorer> openers;  // one for each required scheme that has had no case yet
  int64_t cases = 0;
  bool exhausted = false;
};

Campaign plan_campaign(const SessionOptions& options, Subject& subject) {
  const BackendDescription& backend = subject.backend.description();
  const auto seed = static_cast<uint64_t>(options.selection.seed.value_or(0));
  FuzzSpace space{options.selection.schemes,
                  options.selection.keys,
                  {backend.hidden_multiple, backend.intermediate_multiple}};
  Campaign campaign{&subject, Explorer(space, seed)};
  for (const std::string& scheme : options.log.required) {
    space.schemes = {scheme};
    campaign.openers.emplace_back(space, ~seed);
  }
  return campaign;
}

// What the backend refuses is no result: the run is about what it takes. Returns whether a tactic took it.
bool examine_draw(Session& session, Subject& subject, const CaseLine& line) {
  const SelectedCase selected{.line = line, .group = "fuzz"};
  const Case test = load_case(selected);
  bool taken = false;
  for (const std::string& tactic : subject.tactics) {
    Examination examination = session.examiner().examine(subject.backend, test, tactic);
    if (examination.result.status == Status::Unsupported) continue;
    taken = true;
    session.record(&subject, selected, test, std::move(examination));
  }
  return taken;
}

void advance(Session& session, Campaign& campaign) {
  const bool opening = !campaign.openers.empty();
  Explorer& explorer = opening ? campaign.openers.back() : campaign.explorer;
  const std::optional<CaseLine> line = explorer.next();
  const bool taken = line && examine_draw(session, *campaign.subject, *line);
  if (line) explorer.learn(*line, taken);
  campaign.cases += taken ? 1 : 0;
  campaign.exhausted = !line && !opening;
  if (opening && (taken || !line)) campaign.openers.pop_back();
}

// Otherwise a mistake in them would only make every draw come to nothing.
void check_fuzz_options(const Selection& selection) {
  for (const std::string& scheme : selection.schemes) find_scheme(scheme);
  for (int64_t index = 0; index < 500; ++index) {
    if (random_line({selection.schemes, selection.keys}, 0, index)) return;
  }
  with_keys(parse_case_line(selection.schemes.empty() ? "bf16" : selection.schemes.front()), selection.keys);
  refuse("no random case goes with --set '{}'", selection.keys);
}

}  // namespace

ExitCode run_fuzz(const SessionOptions& options, const FuzzLimits& limits) {
  check_fuzz_options(options.selection);
  Session session(options, Purpose::Fuzz, "");
  std::vector<Campaign> campaigns;
  for (Subject& subject : session.subjects()) campaigns.push_back(plan_campaign(options, subject));

  const std::chrono::duration<double> allowed(
      limits.seconds.value_or(limits.cases ? HUGE_VAL : kDefaultFuzzSeconds));
  const auto start = std::chrono::steady_clock::now();
  const auto is_done = [&](const Campaign& campaign) {
    return campaign.exhausted || campaign.cases == limits.cases;
  };
  while (!std::ranges::all_of(campaigns, is_done) && std::chrono::steady_clock::now() - start < allowed) {
    for (Campaign& campaign : campaigns) {
      if (!is_done(campaign)) advance(session, campaign);
    }
  }
  for (const Campaign& campaign : campaigns) {
    fmt::print("{} took {} from seed {}, and refused {}\n",
               plain_text(campaign.subject->backend.description().name),
               counted(campaign.cases, "random case"), session.log().run().seed,
               with_commas(campaign.explorer.refusals()));
  }
  return session.log().finish();
}

}  // namespace moecheck
