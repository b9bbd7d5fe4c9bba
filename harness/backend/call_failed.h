#pragma once

#include <stdexcept>
#include <string>

#include "reports/outcome.h"

namespace moecheck {

// Ends one request to a backend. Backend's members turn it into a Completion.
class CallFailed : public std::runtime_error {
 public:
  explicit CallFailed(Outcome outcome)
      : std::runtime_error(outcome.message()), outcome_(std::move(outcome)) {}
  const Outcome& outcome() const { return outcome_; }

 private:
  Outcome outcome_;
};

// The backend returned an error, or raised one, in good order.
class ReturnedError : public CallFailed {
 public:
  explicit ReturnedError(const std::string& text) : CallFailed(quoting(FailureKind::Error, text)) {}
};

// The call cannot be recorded as a graph, though it may run eagerly.
class NotCapturable : public CallFailed {
 public:
  explicit NotCapturable(const std::string& reason)
      : CallFailed(Unsupported{"it cannot be captured in a graph: " + reason}) {}
};

// The worker, or what launches it, could not be started.
[[noreturn]] inline void fail_to_start(const std::string& reason) {
  throw CallFailed(broken_worker(cause::BrokenWorker::Trouble::Start, reason));
}

}  // namespace moecheck
