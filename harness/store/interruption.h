// Last words on SIGINT, SIGTERM and SIGHUP.
#pragma once

#include <csignal>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

namespace moecheck {

// A case may take minutes, and a scheduler allows seconds, so `last_words` runs at once, on a thread of its
// own. The process then ends by that signal; a second one ends it sooner. One object at a time.
class Interruption {
 public:
  explicit Interruption(std::function<void()> last_words);
  ~Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  // Holds `last_words` off. Never returns once a signal has come: a scheduler signals the workers too, so
  // what they do from then on is no result.
  [[nodiscard]] std::unique_lock<std::mutex> defer();

 private:
  std::mutex mutex_;
  std::map<int, struct sigaction> replaced_;
  std::thread listener_;
};

}  // namespace moecheck
