#include "harness/commands/bench.h"

#include <algorithm>

#include "harness/ceilings/ceilings.h"
#include "harness/check/measure.h"

namespace moecheck {
namespace {

Device& device_of(Run& run, const Subject& subject) {
  return *std::ranges::find(run.devices, subject.backend.description().device.name, &Device::name);
}

void time_reference(Session& session, const SelectedCase& selected, const TimingOptions& timing) {
  const Case test = load_case(selected);
  session.log().announce(test.line);
  if (const auto profile = session.examiner().profiles().resolve({{"name", "exact"}}, test.problem)) {
    session.log().add(measure_reference(test, *profile, timing));
    return;
  }
  Result skipped = blank_result(test, "reference", "default", "host");
  skipped.message = "the pinned profile does not cover " + skipped.scheme;
  session.log().add(std::move(skipped));
}

}  // namespace

ExitCode run_bench(const SessionOptions& options, const TimingOptions& timing) {
  Session session(options, Purpose::Time, "reference");
  find_ceilings(session);
  for (const SelectedCase& selected : session.cases()) {
    if (session.wants_own_backend()) time_reference(session, selected, timing);
    for (Subject& subject : session.subjects()) {
      const SelectedCase fitted = session.fitted(selected, subject);
      const Case test = load_case(fitted);
      for (const std::string& tactic : subject.tactics) {
        session.log().announce(test.line);
        Examination examination =
            session.examiner().examine(subject.backend, test, tactic, Properties::Cheap);
        if (examination.result.status == Status::Pass && !examination.refused) {
          measure(session.examiner(), subject.backend, test, device_of(session.log().run(), subject), timing,
                  examination);
        }
        session.record(&subject, fitted, test, std::move(examination));
      }
    }
  }
  return session.log().finish();
}

}  // namespace moecheck
