#include "reference/functions/primitives.h"

#include <array>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "reference/core/names.h"
#include "reference/formats/format.h"
#include "reference/functions/elementary.h"
#include "reference/functions/nvidia_functions.h"

namespace moecheck {
namespace {

using OfOne = float (*)(float);
using InPlace = void (*)(std::span<float>);

template <auto Function, size_t... Argument>
constexpr Primitive primitive_of(std::string_view name, std::index_sequence<Argument...> /*arguments*/) {
  return {name, sizeof...(Argument), [](const float* x) -> float { return Function(x[Argument]...); },
          [](std::span<float> first, size_t stride) {
            for (float& value : first) value = Function((&value)[Argument * stride]...);
          }};
}

template <size_t Arity, auto Function>
constexpr Primitive plain(std::string_view name) {
  return primitive_of<Function>(name, std::make_index_sequence<Arity>());
}

template <OfOne Scalar, InPlace Many>
constexpr Primitive vectorized(std::string_view name) {
  return {name, 1, plain<1, Scalar>(name).scalar,
          [](std::span<float> first, size_t /*stride*/) { Many(first); }};
}

// Both skip a NaN, as fminf and fmaxf do.
float smaller(float a, float b) { return b < a || std::isnan(a) ? b : a; }
float larger(float a, float b) { return b > a || std::isnan(a) ? b : a; }
float flush_to_zero(float a) { return std::fabs(a) < std::numeric_limits<float>::min() ? a * 0 : a; }

void exact_exp_in_place(std::span<float> values) {
  const std::vector<float> arguments(values.begin(), values.end());
  exact_exp(arguments, values);
}

constexpr auto kOperators = std::to_array({
    plain<2, [](float a, float b) { return a + b; }>("+"),
    plain<2, [](float a, float b) { return a - b; }>("-"),
    plain<2, [](float a, float b) { return a * b; }>("*"),
    plain<2, [](float a, float b) { return a / b; }>("/"),
    plain<1, [](float a) { return -a; }>("negate"),
});

constexpr auto kFunctions = std::to_array({
    plain<3, [](float a, float b, float c) { return std::fma(a, b, c); }>("fma"),
    plain<2, smaller>("min"),
    plain<2, larger>("max"),
    plain<1, [](float a) { return std::fabs(a); }>("abs"),
    plain<1, flush_to_zero>("ftz"),
    plain<1, [](float a) { return round_to(kBf16, a); }>("bf16"),
    plain<1, [](float a) { return round_to(kFp16, a); }>("fp16"),
    vectorized<exact_exp, exact_exp_in_place>("exp"),
    plain<1, exact_tanh>("tanh"),
    plain<1, exact_sigmoid>("sigmoid"),
    vectorized<nvidia::rcp, nvidia::rcp>("rcp"),
    vectorized<nvidia::rsqrt, nvidia::rsqrt>("rsqrt"),
    vectorized<nvidia::ex2, nvidia::ex2>("ex2"),
    vectorized<nvidia::tanh, nvidia::tanh>("tanh_approx"),
    plain<1, nvidia::ex2_subnormal>("ex2_subnormal"),
    plain<1, nvidia::fast_exp>("fast_expf"),
    plain<1, nvidia::exp>("expf"),
    plain<1, nvidia::tanhf>("tanhf"),
    plain<1, nvidia::erff>("erff"),
    plain<2, nvidia::divide_approx>("divide_approx"),
    plain<2, nvidia::divide_full>("divide_full"),
    plain<1, [](float a) { return nvidia::tanh_f16(round_to(kFp16, a)); }>("tanh_f16"),
    plain<1, [](float a) { return nvidia::tanh_bf16(round_to(kBf16, a)); }>("tanh_bf16"),
    plain<1, [](float a) { return nvidia::ex2_f16(round_to(kFp16, a)); }>("ex2_f16"),
    plain<1, [](float a) { return nvidia::ex2_bf16(round_to(kBf16, a)); }>("ex2_bf16"),
});

}  // namespace

const Primitive& find_primitive(std::string_view name) {
  for (const Primitive& sign : kOperators) {
    if (sign.name == name) return sign;
  }
  return find_by_name(kFunctions, name, "function");
}

}  // namespace moecheck
