#pragma once

#include <stdexcept>
#include <string>

#include "harness/backend/protocol/messages.h"

namespace moecheck {

// Ends a request with this status and message.
class Refusal : public std::runtime_error {
 public:
  Refusal(ReplyStatus status, const std::string& message) : std::runtime_error(message), status_(status) {}
  ReplyStatus status() const { return status_; }

 private:
  ReplyStatus status_;
};

}  // namespace moecheck
