// This process among the ranks of `--ranks`.
#pragma once

#include <moecheck/backend.h>

#include <numeric>
#include <vector>

#include "mpi/exchange.h"

namespace cpu_backend {

// How many items go to each rank and come from each, in one all-to-all.
struct Traffic {
  std::vector<int> sent;
  std::vector<int> received;

  Traffic reversed() const { return {received, sent}; }
};

class World {
 public:
  // Throws if this build has no MPI.
  World();
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  int size() const { return size_; }

  Traffic announce(std::vector<int> sent) const;

  // Each item is `width` values.
  template <typename T>
  std::vector<T> all_to_all(const Traffic& traffic, const std::vector<T>& values, int64_t width) const {
    std::vector<T> received(std::reduce(traffic.received.begin(), traffic.received.end(), int64_t{0}) *
                            width);
    exchange_->swap_items(static_cast<int>(width * sizeof(T)), values.data(), traffic.sent, received.data(),
                          traffic.received);
    return received;
  }

  // Replies with "link", if there is another rank.
  void measure_link(const moecheck_reply* reply) const;

 private:
  const Exchange* exchange_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace cpu_backend
