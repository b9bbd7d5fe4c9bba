#include "harness/commands/check.h"

namespace moecheck {

ExitCode run_check(const SessionOptions& options) {
  Session session(options, Purpose::Check, "recorded");
  Examiner& examiner = session.examiner();
  for (const Job& job : session.jobs()) {
    const Case& test = session.start(job);
    session.record(job, test,
                   job.subject != nullptr ? examiner.examine(job.subject->backend, test, job.tactic)
                                          : examiner.examine_recording(test));
  }
  return session.log().finish();
}

}  // namespace moecheck
