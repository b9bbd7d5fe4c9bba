// How fast cases are made, on one thread.
#include <benchmark/benchmark.h>

#include "cases/generate/case_line.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

void experts(benchmark::State& state, const std::string& keys) {
  set_thread_count(1);
  const Case generated = generate(parse_case_line("qwen3-30b-a3b " + keys));
  const ExpertStore& store = *generated.problem.experts;
  int64_t bytes = 0;
  int64_t next = 0;
  while (state.KeepRunning()) {
    for (const auto& [name, tensor] : store.expert(next++ % store.count()))
      bytes += std::ssize(tensor.bytes());
  }
  state.SetBytesProcessed(bytes);
}
BENCHMARK_CAPTURE(experts, bf16, "bf16");
BENCHMARK_CAPTURE(experts, fp8_block, "fp8_block");
BENCHMARK_CAPTURE(experts, mxfp4, "mxfp4");
BENCHMARK_CAPTURE(experts, nvfp4, "nvfp4");
BENCHMARK_CAPTURE(experts, fp8_block_lattice, "fp8_block data=lattice");

void tokens(benchmark::State& state, const std::string& keys) {
  set_thread_count(1);
  const CaseLine line = parse_case_line("qwen3-30b-a3b tokens=1024 route=logits " + keys);
  while (state.KeepRunning()) benchmark::DoNotOptimize(generate(line));
  state.SetItemsProcessed(state.iterations() * line.tokens);
}
BENCHMARK_CAPTURE(tokens, bf16, "bf16");
BENCHMARK_CAPTURE(tokens, fp8_block, "fp8_block");

}  // namespace
}  // namespace moecheck
