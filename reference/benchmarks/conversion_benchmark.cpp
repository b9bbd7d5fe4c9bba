// Values a second on one thread: rounding, quantizing and activating, beside the scalar codec and libm.
#include <benchmark/benchmark.h>

#include <cmath>

#include "reference/formats/convert.h"
#include "reference/functions/activation.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

constexpr int64_t kRows = 16;
constexpr int64_t kCols = 4096;

template <typename Body>
void measure(benchmark::State& state, const Body& body) {
  std::vector<float> input(kRows * kCols);
  for (size_t i = 0; i < input.size(); ++i) input[i] = static_cast<float>(i * 7919 % 10007) / 1000 - 5;
  std::vector<float> output(input.size());
  while (state.KeepRunning()) {
    body(input, output);
    benchmark::DoNotOptimize(output.data());
    benchmark::ClobberMemory();
  }
  state.SetItemsProcessed(state.iterations() * kRows * kCols);
}

void round_scalar(benchmark::State& state, const Format* format) {
  measure(state, [format](const auto& input, auto& output) {
    for (size_t i = 0; i < input.size(); ++i) output[i] = decode(*format, encode(*format, input[i]));
  });
}

void round_fast(benchmark::State& state, const Format* format) {
  measure(state, [format](const auto& input, auto& output) { round_all(*format, output = input); });
}

void quantize_activations(benchmark::State& state, std::string_view scheme) {
  const Quantization quantization = find_scheme(scheme).activations;
  const std::string variant = default_activation_quantizer(quantization, false);
  measure(state, [&](const auto& input, auto& /*output*/) {
    const Tensor x = Tensor::view(DType::F32, {kRows, kCols}, input.data(), nullptr);
    benchmark::DoNotOptimize(quantize(x, quantization, variant));
  });
}

void activate_exactly(benchmark::State& state, ActivationKind kind) {
  measure(state, [kind](const auto& input, auto& output) { activate({kind, false}, {}, input, output); });
}

void silu_by_libm(benchmark::State& state) {
  measure(state, [](const auto& input, auto& output) {
    for (size_t i = 0; i < input.size(); ++i) output[i] = input[i] / (1 + std::exp(-input[i]));
  });
}

BENCHMARK_CAPTURE(round_scalar, bf16, &kBf16);
BENCHMARK_CAPTURE(round_fast, bf16, &kBf16);
BENCHMARK_CAPTURE(round_fast, fp16, &kFp16);
BENCHMARK_CAPTURE(round_fast, e4m3, &kE4m3);
BENCHMARK_CAPTURE(quantize_activations, fp8_block, "fp8_block");
BENCHMARK_CAPTURE(quantize_activations, int8, "int8");
BENCHMARK_CAPTURE(quantize_activations, mxfp4, "mxfp4");
BENCHMARK_CAPTURE(quantize_activations, nvfp4, "nvfp4");
BENCHMARK_CAPTURE(activate_exactly, silu, ActivationKind::Silu);
BENCHMARK_CAPTURE(activate_exactly, gelu, ActivationKind::Gelu);
BENCHMARK(silu_by_libm);

}  // namespace
}  // namespace moecheck
