#include "harness/backend/request_clock.h"

#include <fmt/core.h>

#include <utility>

#include "harness/progress.h"

namespace moecheck {
namespace {

constexpr double kSecondsToFirstNotice = 5;
constexpr double kSecondsBetweenNotices = 30;

}  // namespace

RequestClock::RequestClock(std::string command, double limit, double compile_limit)
    : command_(std::move(command)),
      limit_(limit),
      compile_limit_(compile_limit),
      next_notice_(kSecondsToFirstNotice) {}

void RequestClock::advance() {
  const auto now = std::chrono::steady_clock::now();
  (compiling_.empty() ? seconds_ : compile_seconds_) +=
      std::chrono::duration<double>(now - std::exchange(last_, now)).count();
}

void RequestClock::note_compiling(const std::string& what) {
  advance();
  compiling_ = what;
}

void RequestClock::show_progress() {
  advance();
  if (compiling_.empty() || compile_seconds_ < next_notice_) return;
  next_notice_ = compile_seconds_ + kSecondsBetweenNotices;
  print_notice(
      fmt::format("Compiling {}: {:.0f} s of at most {:.0f}", compiling_, compile_seconds_, compile_limit_));
}

std::optional<cause::Hang> RequestClock::overrun() {
  advance();
  if (compile_seconds_ > compile_limit_) return cause::Hang{"compile", compile_limit_};
  if (seconds_ > limit_) return cause::Hang{command_, limit_};
  return std::nullopt;
}

}  // namespace moecheck
