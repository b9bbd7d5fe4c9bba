#include "harness/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace moecheck {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

bool stderr_is_terminal() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void print_notice(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  std::fflush(stdout);
  fmt::print(stderr, "{}{}\n", stderr_is_terminal() ? kEraseLine : "", text);
}

ProgressBar::ProgressBar(int64_t total)
    : total_(std::max<int64_t>(total, 1)), in_terminal_(stderr_is_terminal()) {}

void ProgressBar::show(int64_t done, std::string_view label) {
  constexpr int64_t kCells = 20;
  const auto seconds =
      std::chrono::duration_cast<std::chrono::seconds>(std::chrono::steady_clock::now() - start_).count();
  if (!in_terminal_ || seconds < 1) return;
  const std::string filled(std::clamp<int64_t>(done * kCells / total_, 0, kCells), '#');
  std::string line = fmt::format("[{:.<{}}] {}/{} {}:{:02} {}", filled, kCells, done, total_, seconds / 60,
                                 seconds % 60, label);
  line.resize(std::min(line.size(), terminal_width() - 1));
  std::ranges::replace_if(line, [](char c) { return c < ' ' || c > '~'; }, '?');
  std::fflush(stdout);
  fmt::print(stderr, "{}{}", kEraseLine, line);
  visible_ = true;
}

void ProgressBar::clear() {
  if (visible_) std::fwrite(kEraseLine.data(), 1, kEraseLine.size(), stderr);
  visible_ = false;
}

}  // namespace moecheck
