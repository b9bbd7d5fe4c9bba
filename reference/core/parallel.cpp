#include "reference/core/parallel.h"

#include <omp.h>

#include <algorithm>
#include <exception>
#include <mutex>

namespace moecheck {

int thread_count() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }
void set_thread_count(int threads) { omp_set_num_threads(threads); }

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  if (count <= 1 || thread_count() == 1) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  std::mutex mutex;
  std::exception_ptr failure;
  int64_t failed_index = count;
#pragma omp parallel for schedule(dynamic)
  for (int64_t i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (i < failed_index) {
        failed_index = i;
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void parallel_rows(int64_t rows, int64_t width, const std::function<void(int64_t)>& body) {
  constexpr int64_t kElementsPerTask = 1 << 15;
  const int64_t each = kElementsPerTask / std::max<int64_t>(width, 1) + 1;
  parallel_for((rows + each - 1) / each, [&](int64_t task) {
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) body(row);
  });
}

}  // namespace moecheck
