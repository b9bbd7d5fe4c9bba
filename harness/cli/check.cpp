#include <fmt/core.h>

#include <algorithm>

#include "harness/cli/run_commands.h"

namespace moecheck {

ExitCode run_check(const RunRequest& options, Properties properties) {
  Run run(options, Purpose::Check, "recorded",
          properties == Properties::None ? "no properties"
          : options.identifies           ? ""
                                         : "no identification");
  if (properties == Properties::None) fmt::print("Properties are not checked.\n");
  Examiner& examiner = run.examiner();
  for (const Job& job : run.jobs()) {
    run.perform(job, [&](const Case& test) {
      return job.tested != nullptr ? examiner.examine(*job.tested->backend, test, job.tactic,
                                                      std::min(properties, job.selected.properties))
                                   : examiner.examine_recording(test);
    });
  }
  return run.log().finish();
}

}  // namespace moecheck
