#include "harness/runs/inquiry.h"

#include "harness/diagnose/diagnosis.h"
#include "harness/diagnose/groups.h"
#include "harness/diagnose/recurrence.h"
#include "reports/text.h"

namespace moecheck {

std::string argument_text(const SelectedCase& selected) {
  std::vector<std::string> arguments =
      selected.line ? std::vector{to_string(*selected.line)} : selected.arguments;
  if (arguments.front().starts_with('-')) arguments.front().insert(0, "./");
  return shell_command(arguments);
}

ReplayTrials& Inquiry::trials_of(Backend& backend, const std::string& tactic) {
  return trials_.try_emplace({&backend, tactic}, backend).first->second;
}

// A failure that does not repeat would mislead the probes, so that is settled first.
ReplayTrials::Finding Inquiry::find_cause(const FailedJob& job, Examination& examination) {
  const Result& result = examination.result;
  Failure& failure = *examination.result.outcome.failure();
  failure.culprit = exposed_culprit(result);
  if (job.backend == nullptr) return {};
  const std::optional<Recurrence> repeats =
      failure.recurrence ? failure.recurrence
                         : measure_recurrence(examiner_, *job.backend, job.test, examination);
  const bool comes_and_goes = repeats && repeats->wrong > 0;
  ReplayTrials::Finding finding;
  ReplayTrials& trials = trials_of(*job.backend, result.tactic);
  if (trials.takes(failure)) {
    // The command that replays a case also soaks it.
    const auto soaking = [&](const Case& test) {
      return examiner_.examine(*job.backend, test, result.tactic, Properties::Soak);
    };
    const bool fails =
        trials.fails_alone(comes_and_goes && !examination.timed ? soaking : job.examine, job.test);
    finding.trial = fails ? ReplayTrial::Failed : ReplayTrial::Passed;
    if (!fails && !comes_and_goes) finding = trials.find_earlier_cases(job.examine, job.test);
  }
  if (!finding.earlier.empty()) {
    failure.culprit = Culprit::EarlierCalls;
  } else if (comes_and_goes || (repeats && (finding.trial == ReplayTrial::Passed || !examination.breach))) {
    failure.culprit = Culprit::Intermittent;
    failure.recurrence = comes_and_goes ? *repeats : Recurrence{1, repeats->calls + 1};
  } else if (job.selected.line) {
    failure.culprit = stages_.find(examiner_, *job.backend, *job.selected.line, result);
  }
  return finding;
}

// The file holds the call that was wrong, or else the shrunk case. It is the replay if it fails in a new
// worker too.
void Inquiry::keep(const FailedJob& job, Examination& examination, const ReplayTrials::Finding& finding) {
  Failure& failure = *examination.result.outcome.failure();
  const std::optional<CaseLine>& line = job.selected.line;
  std::optional<ShrunkCase> other;  // than the job's own case
  if (examination.breach && !examination.breach->outputs.empty()) {
    other = {examination.breach->test, examination.breach->outputs};
    other->test.sampled_rows.reset();
  }
  const bool repeats = is_steady(failure.culprit);
  std::optional<ShrunkCase> shrunk;
  if (job.backend != nullptr && line && repeats)
    shrunk = shrinker_.shrink(examiner_, *job.backend, *line, examination);
  if (shrunk) failure.shrunk_case = shrunk->test.line;
  Params judged{{"arch", examination.arch}, {"shrunk_case", failure.shrunk_case}};
  judged.merge(to_params(examination.profile), "profile.");
  auto file = job.may_copy ? log_.keep_case(job.order, other ? other->test : job.test,
                                            other ? other->outputs : examination.outputs, judged)
                           : std::nullopt;
  if (shrunk && !file) {
    file = log_.keep_case(job.order, shrunk->test, shrunk->outputs, judged);
    if (file) other = std::move(shrunk);
  }
  failure.replay = {job.command, "", finding.trial};
  if (!failure.shrunk_case.empty())
    failure.replay.of_shrunk = job.command + " " + shell_word(failure.shrunk_case);
  for (const SelectedCase& earlier : finding.earlier) failure.replay.command += " " + argument_text(earlier);
  const auto other_fails = [&] {
    return repeats && finding.trial == ReplayTrial::Failed &&
           trials_of(*job.backend, examination.result.tactic).fails_alone(job.examine, other->test);
  };
  if (file && (!other || other_fails())) {
    failure.replay.file = *file;
    return;
  }
  failure.replay.command += " " + argument_text(job.selected);
  if (file) return;
  if (line && finding.earlier.empty()) {
    log_.keep_line(job.order, job.test.line);
  } else {
    log_.keep_command(job.order, failure.replay.command);
  }
}

void Inquiry::inquire(const FailedJob& job, Examination& examination) {
  diagnose(job.test, examination);
  const ReplayTrials::Finding finding = find_cause(job, examination);
  const Result& result = examination.result;
  const bool has_own_outputs = !examination.breach && !examination.outputs.empty();
  if (has_own_outputs &&
      ++fault_searches_[{job.backend, result.tactic, result.failure()->culprit}] <= kMostSearchesForAFault)
    name_known_fault(job.test, examination);
  keep(job, examination, finding);
}

}  // namespace moecheck
