// The kernels look activations up in tables that the host makes, so these can be checked without a GPU.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "activation_table.h"
#include "kernels/silu.h"
#include "reference/formats/convert.h"
#include "reference/functions/activation.h"
#include "reference/functions/nvidia_functions.h"

namespace {

using cuda_backend::ActivationFormula;
using cuda_backend::Dtype;
using Kind = cuda_backend::ActivationKind;

const moecheck::Format& format_of(Dtype dtype) {
  return dtype == Dtype::Bf16 ? moecheck::kBf16 : moecheck::kFp16;
}

std::vector<float> every_value(Dtype dtype) {
  std::vector<float> values(1 << 16);
  for (uint32_t bits = 0; bits < values.size(); ++bits)
    values[bits] = moecheck::decode(format_of(dtype), bits);
  return values;
}

std::vector<float> reference_values(const ActivationFormula& formula, const std::vector<float>& z,
                                    bool gated) {
  moecheck::Activation activation{static_cast<moecheck::ActivationKind>(formula.kind), gated, formula.alpha,
                                  formula.beta};
  if (std::isfinite(formula.limit)) activation.limit = formula.limit;
  std::vector<float> h(z.size() / (gated ? 2 : 1));
  moecheck::activate(activation, {.dtype = &format_of(formula.dtype), .round_function = true}, z, h);
  return h;
}

bool same_value(float a, float b) {
  return (std::isnan(a) && std::isnan(b)) || std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
}

TEST(CudaActivation, GateTableEqualsTheReferenceOnEveryInput) {
  for (const Dtype dtype : {Dtype::Bf16, Dtype::Fp16}) {
    const std::vector<float> inputs = every_value(dtype);
    for (const ActivationFormula& formula :
         std::initializer_list<ActivationFormula>{{Kind::Silu, dtype},
                                                  {Kind::Silu, dtype, 1.702F, 1, 7},
                                                  {Kind::Gelu, dtype},
                                                  {Kind::GeluTanh, dtype},
                                                  {Kind::Relu, dtype},
                                                  {Kind::Relu2, dtype},
                                                  {Kind::Identity, dtype, 1, 0, 10},
                                                  {Kind::SiluStep, dtype, 1, 0, 7},
                                                  {Kind::Situ, dtype, 4, 25}}) {
      const std::vector<float> expected = reference_values(formula, inputs, false);
      const std::vector<uint16_t> table = cuda_backend::gate_table(formula);
      for (size_t i = 0; i < inputs.size(); ++i) {
        ASSERT_TRUE(same_value(inputs[table[i]], expected[i]))
            << "activation " << static_cast<int>(formula.kind) << " of " << inputs[i] << " gives "
            << inputs[table[i]] << ", not " << expected[i];
      }
    }
  }
}

struct ModelledUnit {
  static float ex2(float x) { return moecheck::nvidia::ex2(x); }
  static float rcp(float x) { return moecheck::nvidia::rcp(x); }
};

TEST(CudaActivation, ComputedSiluEqualsTheTableOnEveryInput) {
  const std::vector<float> inputs = every_value(Dtype::Bf16);
  const std::vector<uint16_t> table = cuda_backend::gate_table({Kind::Silu, Dtype::Bf16});
  for (size_t i = 0; i < inputs.size(); ++i) {
    const float computed = cuda_backend::bf16_silu<ModelledUnit>(inputs[i]);
    ASSERT_TRUE(same_value(moecheck::round_to(moecheck::kBf16, computed), inputs[table[i]])) << inputs[i];
  }
}

TEST(CudaActivation, UpTableEqualsTheReferenceOnEveryInput) {
  for (const Dtype dtype : {Dtype::Bf16, Dtype::Fp16}) {
    for (const float beta : {1.0F, 25.0F}) {
      // With alpha 1, a gate of 64 has the factor 1.
      const ActivationFormula formula{Kind::Situ, dtype, 1, beta};
      const std::vector<float> ups = every_value(dtype);
      std::vector<float> z(ups.size(), 64);
      z.insert(z.end(), ups.begin(), ups.end());
      const std::vector<float> expected = reference_values(formula, z, true);
      const std::vector<float> table = cuda_backend::up_table(formula);
      for (size_t i = 0; i < ups.size(); ++i) ASSERT_TRUE(same_value(table.at(i), expected[i])) << ups[i];
    }
  }
}

}  // namespace
