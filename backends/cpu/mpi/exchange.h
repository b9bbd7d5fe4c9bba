// All that the backend needs of MPI. It lies in a library of its own, so that only --ranks needs libmpi.
#pragma once

#include <span>

namespace cpu_backend {

// An error in any of these ends the process, as MPI's default handler does.
struct Exchange {
  void (*join)(int* rank, int* ranks);
  void (*leave)();
  // One number to and from each rank.
  void (*swap_numbers)(const int* sent, int* received);
  // Sends and receives the given number of items for each rank. The items lie in the order of the ranks.
  void (*swap_items)(int item_bytes, const void* sent, std::span<const int> sent_counts, void* received,
                     std::span<const int> received_counts);
};

}  // namespace cpu_backend

extern "C" __attribute__((visibility("default"))) const cpu_backend::Exchange moecheck_cpu_exchange;
