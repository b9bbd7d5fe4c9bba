#pragma once

#include <cstdint>
#include <functional>

namespace moecheck {

int thread_count();
void set_thread_count(int threads);

// Runs body(0) ... body(count - 1) in any order on all threads, or on the calling thread when that is
// already inside a parallel_for. If some throw, the exception of the lowest index is rethrown.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);
// Runs `body` for each row of `width` elements. A few rows stay on one thread, since waking another costs
// more.
void parallel_rows(int64_t rows, int64_t width, const std::function<void(int64_t)>& body);

}  // namespace moecheck
