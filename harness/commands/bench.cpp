#include "harness/commands/bench.h"

#include <fmt/core.h>

#include <algorithm>

#include "harness/ceilings/ceilings.h"
#include "harness/ceilings/hardware_file.h"
#include "harness/check/measure.h"

namespace moecheck {
namespace {

Device& device_of(Run& run, const Subject& subject) {
  return *std::ranges::find(run.devices, subject.backend.description().device.name, &Device::name);
}

void time_reference(Session& session, const Job& job, const Case& test, const TimingOptions& timing) {
  const auto profile = session.examiner().profiles().resolve({{"name", "exact"}}, test.problem);
  Result result = profile ? measure_reference(test, *profile, timing)
                          : blank_result(test, "reference", "default", "host");
  if (!profile) result.message = "the pinned profile does not cover " + result.scheme;
  result.order = job.order;
  result.group = job.selected.group;
  session.log().add(std::move(result));
}

}  // namespace

ExitCode run_bench(const SessionOptions& options, const TimingOptions& timing) {
  // Before the session sets aside an earlier run, which may be that very file.
  const Hardware hardware = load_hardware(options.hardware);
  Session session(options, Purpose::Time, "reference", fmt::format("{} {}", timing.cold_cache, timing.graph));
  find_ceilings(session, hardware);
  for (const Job& job : session.jobs()) {
    const Case& test = session.start(job);
    if (job.subject == nullptr) {
      time_reference(session, job, test, timing);
      continue;
    }
    Backend& backend = job.subject->backend;
    Examination examination = session.examiner().examine(backend, test, job.tactic, Properties::Cheap);
    if (examination.result.status == Status::Pass && !examination.refused) {
      measure(session.examiner(), backend, test, device_of(session.log().run(), *job.subject), timing,
              examination);
    }
    session.record(job, test, std::move(examination));
  }
  return session.log().finish();
}

}  // namespace moecheck
