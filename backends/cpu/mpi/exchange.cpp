#include "exchange.h"

#include <mpi.h>

#include <numeric>
#include <vector>

namespace cpu_backend {
namespace {

void join(int* rank, int* ranks) {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, rank);
  MPI_Comm_size(MPI_COMM_WORLD, ranks);
}

void leave() { MPI_Finalize(); }

void swap_numbers(const int* sent, int* received) {
  MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
}

std::vector<int> offsets_of(std::span<const int> counts) {
  std::vector<int> offsets(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), 0);
  return offsets;
}

void swap_items(int item_bytes, const void* sent, std::span<const int> sent_counts, void* received,
                std::span<const int> received_counts) {
  // Counted in items, since a count of bytes would soon outgrow an int.
  MPI_Datatype item = MPI_DATATYPE_NULL;
  MPI_Type_contiguous(item_bytes, MPI_BYTE, &item);
  MPI_Type_commit(&item);
  MPI_Alltoallv(sent, sent_counts.data(), offsets_of(sent_counts).data(), item, received,
                received_counts.data(), offsets_of(received_counts).data(), item, MPI_COMM_WORLD);
  MPI_Type_free(&item);
}

}  // namespace
}  // namespace cpu_backend

const cpu_backend::Exchange moecheck_cpu_exchange{cpu_backend::join, cpu_backend::leave,
                                                  cpu_backend::swap_numbers, cpu_backend::swap_items};
