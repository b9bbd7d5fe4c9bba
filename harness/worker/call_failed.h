#pragma once

#include <stdexcept>
#include <string>

#include "reports/outcome.h"

namespace moecheck {

// Ends one request to a backend. Backend's members turn it into a Completion.
class CallFailed : public std::runtime_error {
 public:
  CallFailed(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  Status status() const { return status_; }

 private:
  Status status_;
};

// The backend returned an error, or raised one, in good order.
class ReturnedError : public CallFailed {
 public:
  explicit ReturnedError(const std::string& message) : CallFailed(Status::Crash, message) {}
};

// The call cannot be recorded as a graph, though it may run eagerly.
class NotCapturable : public CallFailed {
 public:
  explicit NotCapturable(const std::string& reason)
      : CallFailed(Status::Unsupported, "it cannot be captured in a graph: " + reason) {}
};

}  // namespace moecheck
