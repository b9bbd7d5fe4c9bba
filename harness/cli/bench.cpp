#include <fmt/core.h>

#include "harness/bench/measure.h"
#include "harness/cli/run_commands.h"
#include "harness/cli/timer.h"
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
  Timer timer(run, hardware, timing);
  for (const BackendUnderTest& tested : run.backends()) timer.rated_device(tested);
  for (const Job& job : run.jobs()) {
    if (run.must_stop()) break;
    run.perform(job, [&](const Case& test) {
      if (job.tested == nullptr) return time_reference(run, test, timing);
      Backend& backend = *job.tested->backend;
      Examination examination = run.examiner().examine(backend, test, job.tactic, Properties::Cheap);
      timer.time_if_passed(*job.tested, test, examination);
      return examination;
    });
  }
  return run.log().finish();
}

}  // namespace moecheck
