#include "world.h"

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>
#include <string>

#include "host.h"

namespace cpu_backend {
namespace {

const Exchange* load_exchange() {
  Dl_info own{};
  dladdr(reinterpret_cast<const void*>(&load_exchange), &own);
  const std::filesystem::path path =
      std::filesystem::path(own.dli_fname).parent_path() / "mpi" / "cpu_exchange.so";
  if (!std::filesystem::exists(path)) {
    throw std::runtime_error(
        "this moecheck was built without MPI. Install Open MPI (on Debian, libopenmpi-dev and openmpi-bin), "
        "and configure and build again: cmake --preset default && ci/build");
  }
  // Open MPI's own plug-ins look for its symbols globally.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  const void* exchange = library != nullptr ? dlsym(library, "moecheck_cpu_exchange") : nullptr;
  if (exchange == nullptr) throw std::runtime_error(std::string("is Open MPI installed? ") + dlerror());
  return static_cast<const Exchange*>(exchange);
}

}  // namespace

World::World() : exchange_(load_exchange()) { exchange_->join(&rank_, &size_); }

World::~World() { exchange_->leave(); }

Traffic World::announce(std::vector<int> sent) const {
  Traffic traffic{std::move(sent), std::vector<int>(size_)};
  exchange_->swap_numbers(traffic.sent.data(), traffic.received.data());
  return traffic;
}

void World::measure_link(const moecheck_reply* reply) const {
  if (size_ == 1) return;
  constexpr int kItemBytes = 4096;
  double best = 0;
  // Small messages stay in the caches, and large ones pay least for their start.
  for (const int items : {64, 2048}) {
    std::vector<int> counts(size_, items / (size_ - 1) + 1);
    counts[rank_] = 0;
    const std::vector<char> sent(std::reduce(counts.begin(), counts.end(), size_t{0}) * kItemBytes, 1);
    std::vector<char> received = sent;
    best = std::max(best, best_rate(static_cast<double>(sent.size()), [&] {
                      exchange_->swap_items(kItemBytes, sent.data(), counts, received.data(), counts);
                    }));
  }
  moecheck_put_real(reply, "link", best);
  moecheck_put_text(reply, "link.source", "measured: MPI_Alltoallv of up to 8 MiB from each rank");
}

}  // namespace cpu_backend
