#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "reports/failure.h"

namespace moecheck {

// The time of one request. While the worker compiles, it counts against a limit of its own.
class RequestClock {
 public:
  RequestClock(std::string command, double limit, double compile_limit);

  // An empty `what` ends the compilation.
  void note_compiling(const std::string& what);
  // Tells the user now and then that a long compilation is going on.
  void show_progress();
  std::optional<cause::Hang> overrun();

  const std::string& command() const { return command_; }

 private:
  void advance();

  std::string command_;
  double limit_;
  double compile_limit_;
  std::string compiling_;
  double seconds_ = 0;
  double compile_seconds_ = 0;
  double next_notice_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace moecheck
