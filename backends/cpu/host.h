// The machine: its threads, its name and its limits.
#pragma once

#include <moecheck/backend.h>

#include <cstdint>
#include <functional>

namespace cpu_backend {

// Runs task(0) ... task(count - 1), and rethrows an exception of theirs.
void on_all_threads(int64_t count, const std::function<void(int64_t)>& task);
// Runs `task` for each row of `width` values. Many rows go to one thread, so that a small call wakes no
// other.
void for_each_row(int64_t rows, int64_t width, const std::function<void(int64_t)>& task);

// `work` per second, at the best of several tries, since other programs can only slow one down.
double best_rate(double work, const std::function<void()>& body);

void describe_host(const moecheck_reply* reply);
void measure_ceilings(const moecheck_reply* reply);

}  // namespace cpu_backend
