// Hopper's barriers, bulk copies and register hand-over.
#pragma once

#include "kernels/launch.cuh"
#include "kernels/shared_memory.cuh"

namespace cuda_backend {

struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The next two avoid a branch, since after one the compiler stops using uniform registers.
  __device__ __forceinline__ void arrive_as_warp() {
    __syncwarp();
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     shared_address(this)),
                 "r"(threadIdx.x % kWarpSize)
                 : "memory");
  }

  // Once for the warp, if the block is one of a cluster of two.
  __device__ __forceinline__ void arrive_in_other_block(bool paired) {
    asm volatile(
        "{ .reg .b32 address; .reg .pred p; setp.ne.b32 p, %2, 0; @p mapa.shared::cluster.u32 address, %0, "
        "%1;\n"
        "@p mbarrier.arrive.shared::cluster.b64 _, [address]; }" ::"r"(shared_address(this)),
        "r"(blockIdx.x % 2 ^ 1), "r"(int{paired && threadIdx.x % kWarpSize == 0})
        : "memory");
  }

  __device__ __forceinline__ void arrive_and_expect(int bulk_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bulk_bytes)
                 : "memory");
  }

  // Arrives once this thread's copy_async calls have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

  __device__ __forceinline__ bool has_passed(uint32_t parity) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return passed != 0;
  }
};

// To that place in another block of the cluster, counted on its barrier as a bulk copy is.
__device__ __forceinline__ void send_to_block(int block, void* place, uint32_t word, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 place, barrier; mapa.shared::cluster.u32 place, %0, %3;\n"
      "mapa.shared::cluster.u32 barrier, %1, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %2, [barrier]; }" ::"r"(
          shared_address(place)),
      "r"(shared_address(&barrier)), "r"(word), "r"(block)
      : "memory");
}

// A position in a ring of buffers.
struct Cursor {
  int slot = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance(int slots) {
    if (++slot == slots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// The barriers of a ring: writers wait for a free slot, readers for a full one.
template <int kSlots>
struct Ring {
  Barrier full[kSlots];
  Barrier free[kSlots];

  __device__ __forceinline__ void initialize(int slot, int writers, int readers) {
    full[slot].initialize(writers);
    free[slot].initialize(readers);
  }
  __device__ __forceinline__ void wait_free(Cursor at) { free[at.slot].wait(at.parity ^ 1); }
  __device__ __forceinline__ void wait_full(Cursor at) { full[at.slot].wait(at.parity); }
  __device__ __forceinline__ bool is_full(Cursor at) { return full[at.slot].has_passed(at.parity); }
};

// Numbers from the first block of a pair to the second, which is never four behind.
class PairMailbox {
 public:
  __device__ __forceinline__ void initialize() {
    for (Barrier& barrier : arrived_) barrier.initialize(1);
  }

  __device__ __forceinline__ void send(uint32_t round, int32_t number) {
    send_to_block(1, numbers_ + round % kSlots, number, arrived_[round % kSlots]);
  }

  __device__ __forceinline__ int32_t receive(uint32_t round) {
    arrived_[round % kSlots].arrive_and_expect(sizeof(int32_t));
    arrived_[round % kSlots].wait(round / kSlots % 2);
    return numbers_[round % kSlots];
  }

 private:
  static constexpr int kSlots = 4;

  Barrier arrived_[kSlots];
  int32_t numbers_[kSlots];
};

// Makes ordinary writes to shared memory visible to the copy engine and the matrix unit.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier,
                                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], "
      "%4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// To the same place, and counted on the same barrier, in both blocks of a cluster of two.
__device__ __forceinline__ void copy_bulk_to_pair(void* to, const void* from, int bytes, Barrier& barrier,
                                                  uint64_t policy) {
  asm volatile(
      "{ .reg .b16 both; mov.b16 both, 3;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], [%1], %2, [%3], both, %4; }" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Of all the cluster's threads that have not ended.
__device__ __forceinline__ void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// True in one lane, in a way that lets the compiler keep that lane's work in uniform registers.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// For a value that is the same in all lanes. The compiler then keeps what depends on it in uniform registers,
// which is where the matrix unit takes its descriptors from.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <int kCount>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace cuda_backend
