#include "activation_table.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <future>
#include <numbers>

namespace cuda_backend {
namespace {

// It has 40 bits or more beyond fp32's, so the C library's last bits do not reach the result.
using Wide = long double;

float decode(Dtype dtype, uint16_t bits) {
  return dtype == Dtype::Bf16 ? __bfloat162float(__nv_bfloat16_raw{bits}) : __half2float(__half_raw{bits});
}

uint16_t encode(Dtype dtype, float value) {
  return dtype == Dtype::Bf16 ? __nv_bfloat16_raw(__float2bfloat16_rn(value)).x
                              : __half_raw(__float2half_rn(value)).x;
}

// NaN stays.
float capped(float value, float limit) { return value > limit ? limit : value; }

Wide sigmoid(Wide x) { return 1 / (1 + std::exp(-x)); }
Wide soft_clamp(Wide x, Wide bound) { return bound * std::tanh(x / bound); }

Wide gate_function(const ActivationFormula& formula, Wide g) {
  switch (formula.kind) {
    case ActivationKind::Silu:
      return g * sigmoid(formula.alpha * g);
    case ActivationKind::SiluStep:
      return g * sigmoid(g);
    case ActivationKind::Gelu:
      return g * std::erfc(-g / std::numbers::sqrt2_v<Wide>) / 2;
    case ActivationKind::GeluTanh:
      return g * sigmoid(std::sqrt(8 / std::numbers::pi_v<Wide>) * (g + 0.044715L * g * g * g));
    case ActivationKind::Relu:
      return g <= 0 ? 0 : g;
    case ActivationKind::Relu2:
      return g <= 0 ? 0 : g * g;
    case ActivationKind::Situ:
      return soft_clamp(g, formula.alpha) * sigmoid(g);
    case ActivationKind::Identity:
      break;
  }
  return g;
}

// On several threads, since a table takes one as long as a whole case does.
template <class Body>
void for_each_code(const Body& body) {
  constexpr size_t kThreads = 8;
  constexpr size_t kRun = 256;  // taken in turn, because large arguments are the slow ones
  std::array<std::future<void>, kThreads> threads;
  for (size_t thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::async([&body, thread] {
      for (size_t first = thread * kRun; first < Activation::kTableEntries; first += kThreads * kRun) {
        for (size_t bits = first; bits < first + kRun; ++bits) body(bits);
      }
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace

std::vector<uint16_t> gate_table(const ActivationFormula& formula) {
  const bool cap_follows = formula.kind == ActivationKind::SiluStep;
  std::vector<uint16_t> table(Activation::kTableEntries);
  for_each_code([&](size_t bits) {
    const float g = decode(formula.dtype, bits);
    const auto f = static_cast<float>(gate_function(formula, cap_follows ? g : capped(g, formula.limit)));
    table[bits] = encode(formula.dtype, cap_follows ? capped(f, formula.limit) : f);
  });
  return table;
}

std::vector<float> up_table(const ActivationFormula& formula) {
  std::vector<float> table(formula.kind == ActivationKind::Situ ? Activation::kTableEntries : 0);
  for (size_t bits = 0; bits < table.size(); ++bits) {
    const float u = std::clamp(decode(formula.dtype, bits), -formula.limit, formula.limit);
    table[bits] = static_cast<float>(soft_clamp(u, formula.beta));
  }
  return table;
}

}  // namespace cuda_backend
