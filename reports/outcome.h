// How a case went. It is a pass only by carrying what was compared.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "reports/failure.h"

namespace moecheck {

// A bound that allows more error than this, relative to the output, would let real faults through.
inline constexpr double kWidestBound = 0.25;

struct Evidence {
  int64_t rows = 0;
  int64_t elements = 0;
  std::optional<double> bound_width;  // of a bounded verdict

  bool is_too_loose() const { return bound_width && !(*bound_width <= kWidestBound); }
  bool operator==(const Evidence&) const = default;
};

struct Passed {
  Passed(Verdict judged_by, Evidence compared, std::string remark = "")
      : verdict(judged_by), evidence(compared), note(std::move(remark)) {}

  Verdict verdict;
  Evidence evidence;
  std::string note;

  bool operator==(const Passed&) const = default;
};

struct Failed {
  Failure failure;
  Evidence evidence;

  bool operator==(const Failed&) const = default;
};

// The backend does not take the case.
struct Unsupported {
  std::string reason;
  bool opt_in = false;  // it needs a feature that the backend does not declare
  bool operator==(const Unsupported&) const = default;
};

// The case could not run, or could prove nothing.
struct Skipped {
  std::string reason;
  Evidence evidence;

  bool operator==(const Skipped&) const = default;
};

class Outcome {
 public:
  Outcome() = default;
  Outcome(Passed passed) : value_(std::move(passed)) {}
  Outcome(Failed failed) : value_(std::move(failed)) {}
  Outcome(Failure failure) : value_(Failed{std::move(failure)}) {}
  Outcome(Unsupported unsupported) : value_(std::move(unsupported)) {}
  Outcome(Skipped skipped) : value_(std::move(skipped)) {}

  Status status() const;
  // Absent when nothing was judged.
  std::optional<Verdict> verdict() const;
  Evidence evidence() const;
  // Why, for people.
  std::string message() const;

  // Null if it is another kind of outcome.
  const Passed* passed() const { return std::get_if<Passed>(&value_); }
  Passed* passed() { return std::get_if<Passed>(&value_); }
  const Unsupported* unsupported() const { return std::get_if<Unsupported>(&value_); }
  const Failure* failure() const;
  Failure* failure();

  // The one rule behind exit codes, --require, the gate and the dashboard: a pass counts only if it compared
  // a row, within a bound that is tight enough. So an empty call passes, and proves nothing.
  bool is_proof() const;
  // Whether it tells anything about the backend.
  bool is_conclusive() const { return is_proof() || failure() != nullptr; }

  // The same, but with another account of what was compared.
  Outcome with_evidence(const Evidence& evidence) const;

  bool operator==(const Outcome&) const = default;

 private:
  std::variant<Skipped, Unsupported, Failed, Passed> value_;
};

}  // namespace moecheck
