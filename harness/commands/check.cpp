#include "harness/commands/check.h"

#include <fmt/core.h>

namespace moecheck {

ExitCode run_check(const SessionOptions& options, Properties properties) {
  Session session(options, Purpose::Check, "recorded", properties == Properties::All ? "" : "no properties");
  if (properties != Properties::All) fmt::print("Properties are not checked.\n");
  Examiner& examiner = session.examiner();
  for (const Job& job : session.jobs()) {
    session.perform(job, [&](const Case& test) {
      return job.subject != nullptr ? examiner.examine(job.subject->backend, test, job.tactic, properties)
                                    : examiner.examine_recording(test);
    });
  }
  return session.log().finish();
}

}  // namespace moecheck
