// A block's threads are fibers, and each runs alone from one barrier to the next.
//
// That is as far apart as a device could let them drift, so a missing barrier gives wrong results. Blocks and
// threads run forward or backward by chance, and shared memory starts as NaN.
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <hip/hip_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/numbers.h"

namespace emulator {
namespace {

constexpr size_t kMostSharedBytes = size_t{48} << 10;
constexpr size_t kSharedGuardBytes = 1024;
constexpr unsigned kMostThreads = 1024;

}  // namespace
}  // namespace emulator

namespace hip_backend {
Words<4> block_memory[(emulator::kMostSharedBytes + emulator::kSharedGuardBytes) / sizeof(Words<4>)];
}  // namespace hip_backend

namespace emulator {
namespace {

using boost::context::fiber;

struct Barrier {
  const char* file = "the kernel's end";
  int line = 0;
};

struct Thread {
  fiber context;
  Barrier waits_at;
};

struct Machine {
  std::vector<Thread> threads = std::vector<Thread>(kMostThreads);
  fiber scheduler;
  const Grid* grid = nullptr;
  std::minstd_rand chance;
};

// Never destroyed, as that would unwind every fiber.
Machine& machine = *new Machine;

[[noreturn]] void fault(const char* reason) {
  std::fprintf(stderr, "HIP emulator: %s\n", reason);
  std::abort();
}

void suspend(Barrier barrier) {
  machine.threads[threadIdx.x].waits_at = barrier;
  machine.scheduler = std::move(machine.scheduler).resume();
}

// Stacks that all began at a page's edge would share a few sets of the cache.
fiber start_thread() {
  constexpr size_t kStackBytes = size_t{128} << 10;
  constexpr size_t kStagger = 320;
  boost::context::protected_fixedsize_stack stacks(kStackBytes);
  const boost::context::stack_context stack = stacks.allocate();
  const size_t skipped = threadIdx.x % 64 * kStagger;
  return {
      std::allocator_arg,
      boost::context::preallocated(static_cast<std::byte*>(stack.sp) - skipped, stack.size - skipped, stack),
      stacks, [](fiber&& scheduler) -> fiber {
        machine.scheduler = std::move(scheduler);
        for (;;) {
          machine.grid->kernel();
          suspend({});
        }
      }};
}

unsigned in_order(unsigned index, unsigned count, bool backward) {
  return backward ? count - 1 - index : index;
}

// False once the kernel has ended.
bool run_to_barrier(unsigned count) {
  const bool backward = machine.chance() % 2 == 0;
  for (unsigned i = 0; i < count; ++i) {
    threadIdx.x = in_order(i, count, backward);
    fiber& context = machine.threads[threadIdx.x].context;
    if (!context) context = start_thread();
    context = std::move(context).resume();
  }
  const Barrier first = machine.threads[0].waits_at;
  for (unsigned i = 1; i < count; ++i) {
    const Barrier own = machine.threads[i].waits_at;
    if (own.line == first.line && (own.file == first.file || std::strcmp(own.file, first.file) == 0))
      continue;
    std::fprintf(stderr, "Thread 0 is at %s:%d, and thread %u at %s:%d\n", first.file, first.line, i,
                 own.file, own.line);
    fault("a block's threads do not meet at one barrier");
  }
  return first.line != 0;
}

}  // namespace

void wait_at(const char* file, int line) { suspend({file, line}); }

void run_grid(const Grid& grid) {
  if (grid.blocks == 0 || grid.threads == 0 || grid.threads > kMostThreads ||
      grid.shared_bytes > kMostSharedBytes || uint64_t{grid.blocks} * grid.threads > UINT32_MAX)
    fault("a device would refuse this launch");
  machine.grid = &grid;
  auto* shared = reinterpret_cast<uint8_t*>(hip_backend::block_memory);
  uint8_t* guard = shared + grid.shared_bytes;
  const bool backward = machine.chance() % 2 == 0;
  for (unsigned i = 0; i < grid.blocks; ++i) {
    blockIdx.x = in_order(i, grid.blocks, backward);
    std::memset(shared, 0xFF, grid.shared_bytes + kSharedGuardBytes);
    while (run_to_barrier(grid.threads)) {
    }
    if (std::count(guard, guard + kSharedGuardBytes, 0xFF) != kSharedGuardBytes)
      fault("a block wrote past its shared memory");
  }
}

}  // namespace emulator
