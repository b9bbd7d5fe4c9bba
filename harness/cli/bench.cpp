#include <fmt/core.h>

#include <set>

#include "harness/bench/measure.h"
#include "harness/ceilings/ceilings.h"
#include "harness/cli/run_commands.h"
#include "harness/store/hardware_file.h"

namespace moecheck {
namespace {

Examination time_reference(Run& run, const Case& test, const TimingOptions& timing) {
  const auto profile = run.examiner().profiles().resolve({{"name", "exact"}}, test.problem);
  if (profile) return {.result = measure_reference(test, *profile, timing), .timed = true};
  Result result = blank_result(test, "reference", "default", "host");
  result.outcome = Skipped{"the pinned profile does not cover " + result.scheme};
  return {std::move(result)};
}

}  // namespace

ExitCode run_bench(const RunRequest& options, const TimingOptions& timing) {
  // Before the run sets aside an earlier one, which may be that very file.
  const Hardware hardware = load_hardware(options.hardware);
  Run run(options, Purpose::Time, "reference", fmt::format("{} {}", timing.cold_cache, timing.graph));
  std::set<std::string> rated;
  const auto rated_device = [&](const BackendUnderTest& tested) -> const Device& {
    Device& device = run.device_of(tested);
    if (rated.insert(device.name).second) find_ceilings(run, hardware, device);
    return device;
  };
  for (const BackendUnderTest& tested : run.backends()) rated_device(tested);
  for (const Job& job : run.jobs()) {
    run.perform(job, [&](const Case& test) {
      if (job.tested == nullptr) return time_reference(run, test, timing);
      Backend& backend = *job.tested->backend;
      Examination examination = run.examiner().examine(backend, test, job.tactic, Properties::Cheap);
      if (examination.result.status() == Status::Pass && !examination.refused)
        measure(run.examiner(), backend, test, rated_device(*job.tested), timing, examination);
      return examination;
    });
  }
  return run.log().finish();
}

}  // namespace moecheck
