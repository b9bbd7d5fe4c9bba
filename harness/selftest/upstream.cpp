#include "harness/selftest/upstream.h"

#include <fmt/core.h>

#include "backends/faulty/kernel.h"
#include "cases/generate/case_line.h"
#include "harness/commands/progress.h"

namespace moecheck {
namespace {

// Every test is given the options of the best-known models, whether or not its library runs it with them.
constexpr auto kLayerOptions = std::to_array<std::string_view>({
    "routing=softmax",
    "routing=deepseek-v3 routing.n_group=4 routing.topk_group=2 top_k=4 shared=fused",
    "routing=llama4 top_k=1 weight_on=input",
    "routing=gpt-oss alpha=1.702 beta=1 limit=7 expert_bias=true",
    "routing=renormalize activation=situ",
    "routing=renormalize ep=2 ep_rank=1 shared=fused",
});
constexpr auto kRouterOptions = std::to_array<std::string_view>({
    "routing=renormalize experts=128 top_k=8",
    "routing=deepseek-v3 experts=256 top_k=8",
});

struct Trial {
  const UpstreamTest* test;
  CaseLine line;
};

std::vector<Trial> upstream_trials() {
  std::vector<Trial> trials;
  for (const UpstreamTest& test : upstream_tests()) {
    for (const std::string_view scheme : test.schemes) {
      const bool alone = scheme == "op=route";
      for (const std::string_view options :
           alone ? std::span<const std::string_view>(kRouterOptions) : kLayerOptions) {
        trials.push_back({&test, parse_case_line(fmt::format("{} {} {} logits=normal {}", scheme, test.inputs,
                                                             options, alone ? "" : "data=normal"))});
      }
    }
  }
  return trials;
}

// One case of one test. Memory is fresh, as a test's tensors mostly are, and each call is made once.
class UpstreamRun {
 public:
  explicit UpstreamRun(const Trial& trial) : test_(*trial.test), case_(generate(trial.line)) {}

  void try_fault(const faulty::Fault& fault, UpstreamFinding& finding) {
    if (finding.reach == Reach::Caught || !fault.applies(faulty::Call(case_.problem))) return;
    if (plain_.empty()) compute_without_fault();
    const TensorMap outputs = faulty::run_kernel(fault, faulty::Call(case_.problem));
    if (outputs == plain_) return;
    finding.reach = Reach::Tolerated;
    if (!test_.passes(plain_, outputs)) finding = {Reach::Caught, std::string(test_.name), case_.line};
  }

 private:
  // The reference is the kernel's own fault-free twin, so no rounding noise hides a fault or adds to it.
  void compute_without_fault() {
    Problem& problem = case_.problem;
    if (problem.experts) problem.experts = stacked_experts(stack_experts(*problem.experts));
    plain_ = faulty::run_kernel(faulty::controls().front(), faulty::Call(problem));
  }

  const UpstreamTest& test_;
  Case case_;
  TensorMap plain_;
};

}  // namespace

std::vector<UpstreamFindings> try_upstream_tests(const std::vector<const faulty::Fault*>& faults) {
  const std::vector<Trial> trials = upstream_trials();
  std::vector<UpstreamFindings> findings(faults.size());
  ProgressBar progress(std::ssize(trials));
  for (const Trial& trial : trials) {
    const Library library = trial.test->library;
    progress.show(&trial - trials.data(), kLibraryNames.name(library) + "'s tests");
    UpstreamRun run(trial);
    for (size_t i = 0; i < faults.size(); ++i)
      run.try_fault(*faults[i], findings[i].at(static_cast<size_t>(library)));
  }
  return findings;
}

}  // namespace moecheck
