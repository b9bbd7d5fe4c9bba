#include "harness/commands/check.h"

#include <set>

namespace moecheck {

ExitCode run_check(const SessionOptions& options) {
  Session session(options, Purpose::Check, "recorded");
  // Rounding up to a backend's multiples may turn two lines into one.
  std::set<std::pair<const Subject*, std::string>> done;
  for (const SelectedCase& selected : session.cases()) {
    if (session.wants_own_backend()) {
      const Case test = load_case(selected);
      session.log().announce(test.line);
      session.record(nullptr, selected, test, session.examiner().examine_recording(test));
    }
    for (Subject& subject : session.subjects()) {
      const SelectedCase fitted = session.fitted(selected, subject);
      if (fitted.line && !done.emplace(&subject, to_string(*fitted.line)).second) continue;
      const Case test = load_case(fitted);
      for (const std::string& tactic : subject.tactics) {
        session.log().announce(test.line);
        session.record(&subject, fitted, test, session.examiner().examine(subject.backend, test, tactic));
      }
    }
  }
  return session.log().finish();
}

}  // namespace moecheck
