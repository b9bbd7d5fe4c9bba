#include "reports/stored_outcome.h"

#include "reports/failure_text.h"

namespace moecheck {

StoredOutcome to_stored(const Outcome& outcome) {
  StoredOutcome stored{outcome.status(), outcome.verdict(), outcome.evidence(), {}, outcome.message()};
  if (const Failure* failure = outcome.failure()) {
    const FailureWords words = failure_words(*failure);
    stored.failure = *failure;
    stored.diagnosis = {failure->stage,
                        words.extent,
                        words.example,
                        words.pattern,
                        words.known_fault,
                        failure->shrunk_case,
                        replay_text(failure->replay),
                        failure->error_map};
  }
  if (const Unsupported* unsupported = outcome.unsupported()) stored.opt_in = unsupported->opt_in;
  return stored;
}

Outcome from_stored(StoredOutcome stored) {
  if (stored.status == Status::Unsupported) return Unsupported{std::move(stored.message), stored.opt_in};
  if (stored.status == Status::Skipped) return Skipped{std::move(stored.message), stored.evidence};
  if (stored.status == Status::Pass) {
    // Without a verdict, nothing was compared.
    return Passed(stored.verdict.value_or(Verdict::Property), stored.verdict ? stored.evidence : Evidence{},
                  std::move(stored.message));
  }
  Failure& failure = stored.failure.value();
  Diagnosis& diagnosis = stored.diagnosis;
  failure.verdict = stored.verdict.value_or(Verdict::Property);
  failure.shrunk_case = std::move(diagnosis.shrunk_case);
  failure.error_map = std::move(diagnosis.error_map);
  failure.stored_words = {std::move(stored.message), std::move(diagnosis.extent),
                          std::move(diagnosis.example), std::move(diagnosis.pattern),
                          std::move(diagnosis.known_fault)};
  return Failed{std::move(failure), stored.evidence};
}

}  // namespace moecheck
