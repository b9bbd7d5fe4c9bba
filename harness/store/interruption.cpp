#include "harness/store/interruption.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace moecheck {
namespace {

std::atomic<int> signal_caught{0};
sem_t listener_wakes;

void note_signal(int number) {
  signal_caught = number;
  sem_post(&listener_wakes);
}

[[noreturn]] void end_by_signal(int number) {
  std::signal(number, SIG_DFL);
  std::raise(number);
  _exit(128 + number);  // the first process of a container outlives its own signals
}

}  // namespace

Interruption::Interruption(std::function<void()> last_words) {
  sem_init(&listener_wakes, 0, 0);
  listener_ = std::thread([this, speak = std::move(last_words)] {
    while (sem_wait(&listener_wakes) != 0) {
    }
    if (signal_caught == 0) return;
    const std::scoped_lock lock(mutex_);
    try {
      speak();
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
      std::fputs("\n", stderr);
    }
    end_by_signal(signal_caught);
  });
  struct sigaction action{};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    sigaction(number, nullptr, &replaced_[number]);
    if (replaced_[number].sa_handler != SIG_IGN) sigaction(number, &action, nullptr);  // as under nohup
  }
}

Interruption::~Interruption() {
  for (const auto& [number, action] : replaced_) sigaction(number, &action, nullptr);
  sem_post(&listener_wakes);
  listener_.join();
  sem_destroy(&listener_wakes);
}

std::unique_lock<std::mutex> Interruption::defer() {
  while (signal_caught != 0) pause();
  return std::unique_lock(mutex_);
}

}  // namespace moecheck
