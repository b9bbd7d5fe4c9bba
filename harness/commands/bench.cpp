#include "harness/commands/bench.h"

#include <fmt/core.h>

#include <set>

#include "harness/ceilings/ceilings.h"
#include "harness/ceilings/hardware_file.h"
#include "harness/check/measure.h"

namespace moecheck {
namespace {

Examination time_reference(Session& session, const Case& test, const TimingOptions& timing) {
  const auto profile = session.examiner().profiles().resolve({{"name", "exact"}}, test.problem);
  if (profile) return {.result = measure_reference(test, *profile, timing), .timed = true};
  Result result = blank_result(test, "reference", "default", "host");
  result.outcome = Skipped{"the pinned profile does not cover " + result.scheme};
  return {std::move(result)};
}

}  // namespace

ExitCode run_bench(const SessionOptions& options, const TimingOptions& timing) {
  // Before the session sets aside an earlier run, which may be that very file.
  const Hardware hardware = load_hardware(options.hardware);
  Session session(options, Purpose::Time, "reference", fmt::format("{} {}", timing.cold_cache, timing.graph));
  std::set<std::string> rated;
  const auto rated_device = [&](const Subject& subject) -> const Device& {
    Device& device = session.device_of(subject);
    if (rated.insert(device.name).second) find_ceilings(session, hardware, device);
    return device;
  };
  for (const Subject& subject : session.subjects()) rated_device(subject);
  for (const Job& job : session.jobs()) {
    session.perform(job, [&](const Case& test) {
      if (job.subject == nullptr) return time_reference(session, test, timing);
      Backend& backend = job.subject->backend;
      Examination examination = session.examiner().examine(backend, test, job.tactic, Properties::Cheap);
      if (examination.result.status() == Status::Pass && !examination.refused)
        measure(session.examiner(), backend, test, rated_device(*job.subject), timing, examination);
      return examination;
    });
  }
  return session.log().finish();
}

}  // namespace moecheck
