// multiply() on one thread, at the size of a Qwen3 expert's first GEMM. "left" is the share of the outputs
// that the fast path leaves to the scalar twin.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cmath>

#include "reference/core/parallel.h"
#include "reference/gemm/instruction_set.h"
#include "reference/gemm/vectorized.h"
#include "reference/tests/gemm_operands.h"

namespace moecheck {
namespace {

constexpr int64_t kInner = 2048;
constexpr int64_t kColumns = 1536;

void time_multiply(benchmark::State& state, const char* scheme_name, const char* unit, Scaling scaling) {
  const Scheme scheme = find_scheme(scheme_name);
  const GemmArithmetic arithmetic{unit, 0, scaling};
  testing::OperandMaker maker(1, testing::Texture::Ordinary);
  const Matrix a = maker.make(scheme.activations, state.range(0), kInner);
  const Matrix b = maker.make(scheme.weights, kColumns, kInner);
  std::vector<float> out(a.rows * b.rows);
  set_thread_count(1);
  for ([[maybe_unused]] auto iteration : state) multiply(a, b, arithmetic, *scheme.dtype, out);

  multiply_vectorized(make_plan(a, b, arithmetic, *scheme.dtype), a, b, out);
  const auto left = std::ranges::count_if(out, [](float value) { return std::isnan(value); });
  state.counters["left"] = static_cast<double>(left) / static_cast<double>(out.size());
  state.counters["products"] = {static_cast<double>(out.size() * kInner),
                                benchmark::Counter::kIsIterationInvariantRate};
  state.SetLabel(kInstructionSetNames.name(instruction_set()));
}

#define TIME_MULTIPLY(scheme, unit, scaling)                                             \
  BENCHMARK_CAPTURE(time_multiply, scheme##_on_##unit, #scheme, #unit, Scaling::scaling) \
      ->ArgName("rows")                                                                  \
      ->Arg(1)                                                                           \
      ->Arg(64)                                                                          \
      ->Unit(benchmark::kMillisecond)

TIME_MULTIPLY(bf16, exact, Exact);
TIME_MULTIPLY(fp8_block, exact, Exact);
TIME_MULTIPLY(mxfp4, exact, Exact);
TIME_MULTIPLY(nvfp4, exact, Exact);
TIME_MULTIPLY(int8, exact, Exact);
TIME_MULTIPLY(int4_a16, exact, Exact);
TIME_MULTIPLY(bf16, f32_fma, None);
TIME_MULTIPLY(bf16, sm80, None);
TIME_MULTIPLY(bf16, sm90, None);
TIME_MULTIPLY(int4_a16, sm90, Dequantize);
TIME_MULTIPLY(fp8_block, sm90_wgmma_fp8, Block);
TIME_MULTIPLY(fp8_block, sm90_widened_fp8, Block);
TIME_MULTIPLY(mxfp8, sm100_mxfp8, None);
TIME_MULTIPLY(nvfp4, sm100_fp4, Tensor);
TIME_MULTIPLY(bf16, cdna2, None);
TIME_MULTIPLY(bf16, cdna3, None);
TIME_MULTIPLY(fp8_block_fnuz, cdna3_fp8, Block);
TIME_MULTIPLY(int8, int8, Row);
BENCHMARK_CAPTURE(time_multiply, bf16_on_declared, "bf16", "truncated/L=32/F=16", Scaling::None)
    ->ArgName("rows")
    ->Arg(64)
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace moecheck
