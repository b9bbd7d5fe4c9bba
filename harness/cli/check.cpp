#include <fmt/core.h>

#include <algorithm>

#include "harness/cli/run_commands.h"
#include "harness/cli/timer.h"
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
  for (const Job& job : run.jobs()) {
    if (run.must_stop()) break;
    run.perform(job, [&](const Case& test) {
      if (job.tested == nullptr) return examiner.examine_recording(test);
      Backend& backend = *job.tested->backend;
      Examination examination =
          examiner.examine(backend, test, job.tactic, std::min(properties, job.selected.properties));
      // Whoever asks which of a framework's kernels are right for a model also wants the fastest.
      const bool is_choice = !examination.result.implementation.empty() && has_tactics(backend.description());
      if (is_choice && job.selected.worth_timing && properties != Properties::None)
        timer.time_if_passed(*job.tested, test, examination);
      return examination;
    });
  }
  return run.log().finish();
}

}  // namespace moecheck
