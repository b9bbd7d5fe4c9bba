#include "host.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

#include "product.h"

namespace cpu_backend {
namespace {

auto widest_product() {
#ifdef HAS_AVX2_PRODUCT
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &product_avx2;
#endif
  return &product_baseline;
}

int64_t thread_count() {
  int64_t threads = 0;
#pragma omp parallel reduction(+ : threads)
  threads += 1;
  return threads;
}

// Empty where Linux gives none, as on most Arm machines.
std::string model_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "";
}

double read_bandwidth() {
  constexpr int64_t kChunks = 256;
  constexpr int64_t kChunkWords = int64_t{1} << 18;
  const std::vector<uint64_t> memory(kChunks * kChunkWords, 1);
  std::vector<uint64_t> sums(kChunks);
  return best_rate(static_cast<double>(memory.size() * sizeof(uint64_t)), [&] {
    on_all_threads(kChunks, [&](int64_t chunk) {
      const uint64_t* words = memory.data() + chunk * kChunkWords;
      sums[chunk] = std::reduce(words, words + kChunkWords);
    });
  });
}

double product_rate() {
  constexpr int64_t kSize = 768;
  const int64_t threads = thread_count();
  const std::vector<float> operand(kSize * kSize, 1);
  std::vector<std::vector<float>> results(threads, operand);
  return best_rate(static_cast<double>(2 * kSize * kSize * kSize * threads), [&] {
    on_all_threads(threads, [&](int64_t thread) {
      multiply({operand.data(), operand.data(), results[thread].data(), kSize, kSize, kSize});
    });
  });
}

}  // namespace

void multiply(const Product& product) { widest_product()(product); }

void on_all_threads(int64_t count, const std::function<void(int64_t)>& task) {
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) if (count > 1)
  for (int64_t index = 0; index < count; ++index) {
    try {
      task(index);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void for_each_row(int64_t rows, int64_t width, const std::function<void(int64_t)>& task) {
  constexpr int64_t kValuesPerTask = 1 << 16;
  const int64_t step = 1 + kValuesPerTask / std::max<int64_t>(width, 1);
  on_all_threads((rows + step - 1) / step, [&](int64_t part) {
    const int64_t end = std::min(rows, (part + 1) * step);
    for (int64_t row = part * step; row < end; ++row) task(row);
  });
}

double best_rate(double work, const std::function<void()>& body) {
  constexpr int kTries = 8;
  double best = 0;
  for (int i = 0; i < kTries; ++i) {
    const auto start = std::chrono::steady_clock::now();
    body();
    best = std::max(best,
                    work / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

void describe_host(const moecheck_reply* reply) {
  utsname system{};
  uname(&system);
  const std::string model = model_name();
  moecheck_put_text(reply, "device", model.empty() ? system.machine : model.c_str());
  moecheck_put_text(reply, "arch", system.machine);
  moecheck_put_int(reply, "compute_units", thread_count());
  moecheck_put_int(reply, "memory_bytes", sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

void measure_ceilings(const moecheck_reply* reply) {
  moecheck_put_real(reply, "bandwidth", read_bandwidth());
  moecheck_put_text(reply, "bandwidth.source", "measured: reading 512 MiB on all threads");
  const double rate = product_rate();
  for (const char* type : {"bf16", "fp16", "fp8", "int8", "fp4"}) {
    const std::string key = std::string("peak.") + type;
    moecheck_put_real(reply, key.c_str(), rate);
    moecheck_put_text(
        reply, (key + ".source").c_str(),
        "measured: Eigen's fp32 product on all threads, which this backend uses for every type");
  }
}

}  // namespace cpu_backend
