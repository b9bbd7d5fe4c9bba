// The programs that a night runs.
#pragma once

#include <sys/types.h>

#include <optional>

#include "harness/nightly/night.h"

namespace moecheck {

// Thrown by what waits, once SIGINT or SIGTERM has come.
struct NightStopped {};
void catch_stop_signals();
void sleep_unless_stopped(double seconds);

// It is asked to end, and waited for, if it still runs when this object goes.
class Child {
 public:
  // Starts the command. With a `log`, what it prints is appended there.
  explicit Child(const Words& command, const std::filesystem::path& log = {});
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  // Returns the exit status as a shell gives it: 128 plus the number for a signal, and 127 if it could not
  // start.
  int wait();

 private:
  pid_t process_ = 0;
};

enum class Complaints : uint8_t { Shown, Dropped };
// The lines that it prints; nothing if it fails, or is not installed.
std::optional<Words> lines_printed_by(const Words& command, Complaints complaints = Complaints::Dropped);

}  // namespace moecheck
