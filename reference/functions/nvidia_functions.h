// NVIDIA's approximate functions, bit for bit. docs/matrix-units.md gives the evidence.
#pragma once

namespace moecheck::nvidia {

// The special function unit. The first three flush subnormal inputs and results to zero.
float rcp(float x);    // rcp.approx.ftz.f32
float rsqrt(float x);  // rsqrt.approx.ftz.f32
float ex2(float x);    // ex2.approx.ftz.f32
float tanh(float x);   // tanh.approx.f32

// What compilers build from it.
float ex2_subnormal(float x);           // ex2.approx.f32
float fast_exp(float x);                // __expf, and Triton's tl.exp
float exp(float x);                     // expf
float divide_approx(float a, float b);  // div.approx.f32, and __fdividef
float divide_full(float a, float b);    // div.full.f32, and Triton's /

}  // namespace moecheck::nvidia
