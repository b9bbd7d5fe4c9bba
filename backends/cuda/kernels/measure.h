// Kernels for timing and for the device's ceilings.
#pragma once

#include "kernels/types.h"

namespace cuda_backend {

// Reads every byte, and then keeps the stream busy until the kernel has run for `least_ns`.
struct ReadAll {
  void* memory = nullptr;
  size_t bytes = 0;  // a multiple of 16
  uint64_t least_ns = 0;
};
void launch(const ReadAll& args, const Stream& stream);

// Values that are about normally distributed: a device draws less power on zeros, and so runs faster.
struct FillRandom {
  void* memory = nullptr;
  size_t bytes = 0;  // a multiple of 16
  MmaInput type = MmaInput::Bf16;
};
void launch(const FillRandom& args, const Stream& stream);

// Sets `differs` to 1 if the two hold other 16-bit values.
struct FindDifference {
  const uint16_t* first = nullptr;
  const uint16_t* second = nullptr;
  int64_t count = 0;
  int32_t* differs = nullptr;
};
void launch(const FindDifference& args, const Stream& stream);

// Hopper's matrix units, fed from shared memory alone.
struct MultiplyInPlace {
  static constexpr int kWeightRows = 256;
  static constexpr int kTokens = 160;
  static constexpr int kBytes = (kWeightRows + kTokens) * 128;

  void* operands = nullptr;  // kBytes
  MmaInput type = MmaInput::Bf16;
  int steps = 0;  // of 128 bytes, on each multiprocessor
};
void launch(const MultiplyInPlace& args, const Stream& stream);

}  // namespace cuda_backend
