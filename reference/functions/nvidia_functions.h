// NVIDIA's approximate functions, bit for bit. The primitives and their 16-bit forms equal an H200 on every
// input, and the compound functions on 2^25 each. No other architecture has been tried.
// Any NaN that the first four return is 0x7FFFFFFF, as on the hardware.
#pragma once

#include <span>

namespace moecheck::nvidia {

// The special function unit. The first three flush subnormal inputs and results to zero.
float rcp(float x);    // rcp.approx.ftz.f32
float rsqrt(float x);  // rsqrt.approx.ftz.f32
float ex2(float x);    // ex2.approx.ftz.f32
float tanh(float x);   // tanh.approx.f32

// These compute the same functions in place, at vector speed and on the calling thread.
void rcp(std::span<float> values);
void rsqrt(std::span<float> values);
void ex2(std::span<float> values);
void tanh(std::span<float> values);

// The 16-bit forms. Their arguments and results are floats that hold values of that format.
float tanh_f16(float x);   // tanh.approx.f16
float tanh_bf16(float x);  // tanh.approx.bf16
float ex2_f16(float x);    // ex2.approx.f16
float ex2_bf16(float x);   // ex2.approx.ftz.bf16

// What compilers build from it.
float ex2_subnormal(float x);           // ex2.approx.f32
float fast_exp(float x);                // __expf, and Triton's tl.exp
float exp(float x);                     // expf
float divide_approx(float a, float b);  // div.approx.f32, and __fdividef
float divide_full(float a, float b);    // div.full.f32, and Triton's /
float tanhf(float x);                   // CUDA's tanhf
float erff(float x);                    // CUDA's erff

}  // namespace moecheck::nvidia
