#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace moecheck {

// One line on standard error, in place of any bar.
void print_notice(std::string text);

// A bar on standard error. It shows only in a terminal, and only once the work has taken a second.
class ProgressBar {
 public:
  explicit ProgressBar(int64_t total);
  ~ProgressBar() { clear(); }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void show(int64_t done, std::string_view label);
  // Call before printing anything else.
  void clear();

 private:
  int64_t total_;
  bool in_terminal_;
  bool visible_ = false;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace moecheck
