#include <fmt/core.h>

#include <algorithm>

#include "harness/cli/run_commands.h"
#include "harness/cli/timer.h"
#include "harness/runs/pipeline.h"
#include "harness/store/hardware_file.h"

namespace moecheck {

ExitCode run_check(const RunRequest& options, Properties properties) {
  Run run(options, Purpose::Check, "recorded",
          properties == Properties::None ? "no properties"
          : options.identifies           ? ""
                                         : "no identification");
  if (properties == Properties::None) fmt::print("Properties are not checked.\n");
  Examiner& examiner = run.examiner();
  Timer timer(run, load_hardware(""), {});
  const auto properties_of = [&](const Job& job) { return std::min(properties, job.selected.properties); };
  // Whoever asks which of a framework's kernels are right for a model also wants the fastest.
  const auto may_be_timed = [&](const Job& job) {
    return job.selected.worth_timing && properties != Properties::None &&
           has_tactics(job.tested->backend->description());
  };
  const auto examine = [&](const Job& job, const Case& test) {
    if (job.tested == nullptr) return examiner.examine_recording(test);
    Examination examination = examiner.examine(*job.tested->backend, test, job.tactic, properties_of(job));
    if (may_be_timed(job) && !examination.result.implementation.empty())
      timer.time_if_passed(*job.tested, test, examination);
    return examination;
  };
  const auto plain_properties = [&](const Job& job) {
    return job.tested == nullptr || may_be_timed(job) ? std::nullopt : std::optional(properties_of(job));
  };
  Pipeline(run, {examine, plain_properties}).perform_all();
  return run.log().finish();
}

}  // namespace moecheck
