#include "kernels/launch.cuh"
#include "kernels/transfer.h"

namespace cuda_backend {
namespace {

constexpr int kWordsOfAThread = 4;

__device__ __forceinline__ bool is_same(uint8_t a, uint8_t b) { return a == b; }
__device__ __forceinline__ bool is_same(const uint4& a, const uint4& b) {
  return ((a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w)) == 0;
}

template <class Word>
__device__ __forceinline__ void move_word(const moecheck_span& span, uint64_t at, Word filled,
                                          int32_t* differs) {
  const auto word = [at](void* start) -> Word& {
    return *reinterpret_cast<Word*>(static_cast<uint8_t*>(start) + at);
  };
  if (span.action == MOECHECK_TO_DEVICE) {
    word(span.device) = word(span.host);
  } else if (span.action == MOECHECK_TO_HOST) {
    word(span.host) = word(span.device);
  } else if (span.action == MOECHECK_FILL) {
    word(span.device) = filled;
  } else if (!is_same(word(span.device), filled)) {
    *differs = 1;
  }
}

// Each span has `blocks_each` blocks, which take its aligned words in turn. Its first threads take the bytes
// at its ends.
__global__ void move_bytes(const __grid_constant__ MoveBytes args, const int blocks_each) {
  constexpr uint64_t kWidth = sizeof(uint4);
  const moecheck_span& span = args.spans[blockIdx.x / blocks_each];
  const uint64_t thread = uint64_t{blockIdx.x % blocks_each} * kRowThreads + threadIdx.x;
  const uint64_t head = min(span.bytes, -reinterpret_cast<uint64_t>(span.device) % kWidth);
  const uint64_t tail = span.bytes - (span.bytes - head) % kWidth;
  const uint32_t four = span.value * 0x01010101U;
  for (uint64_t at = head + thread * kWidth; at < tail; at += kWidth * kRowThreads * blocks_each)
    move_word(span, at, uint4{four, four, four, four}, args.differs);
  if (thread < head) move_word(span, thread, span.value, args.differs);
  if (tail + thread < span.bytes) move_word(span, tail + thread, span.value, args.differs);
}

}  // namespace

void launch(const MoveBytes& args, const Stream& stream) {
  uint64_t longest = 1;
  for (int i = 0; i < args.count; ++i) longest = std::max(longest, args.spans[i].bytes);
  const auto wanted = ceil_div<int64_t>(longest, sizeof(uint4) * kWordsOfAThread * kRowThreads);
  const int blocks_each = static_cast<int>(std::min<int64_t>(wanted, int64_t{2} * stream.multiprocessors));
  launch_kernel(move_bytes, {int64_t{args.count} * blocks_each}, stream, args, blocks_each);
}

}  // namespace cuda_backend
