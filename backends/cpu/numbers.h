// The number formats, rounded by the processor's own addition.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace cpu_backend {

enum class Type : uint8_t { F32, Bf16, Fp16, E4m3, E4m3Fnuz, E2m1, E8m0, Int8, Uint4 };

// The nearest value, with ties to even. Types of 8 bits or fewer saturate. Not for E8m0 or Uint4.
float nearest(Type type, float value);
void round_each(Type type, std::span<float> values);

// Elements `first` onwards of an array. 4-bit codes are two to a byte.
void load(Type type, const void* array, int64_t first, std::span<float> values);
float load(Type type, const void* array, int64_t index);
// Stores nearest() of each value. For 4-bit codes, `first` must be even.
void store(Type type, std::span<const float> values, void* array, int64_t first);

}  // namespace cpu_backend
