#include "harness/tests/support/upstream.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/faulty/kernel.h"
#include "cases/generate/case_line.h"
#include "harness/progress.h"
#include "reference/core/error.h"
#include "reference/quantize/weight_preparation.h"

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
    "routing=renormalize hidden=384 intermediate=384",
    "routing=renormalize hidden=288 intermediate=352",
});
constexpr auto kRouterOptions = std::to_array<std::string_view>({
    "routing=renormalize experts=128 top_k=8",
    "routing=deepseek-v3 experts=256 top_k=8",
});

struct UpstreamCase {
  const UpstreamTest* test;
  CaseLine line;
};

void add_trial(const UpstreamTest& test, const CaseLine& base, std::string_view options,
               std::vector<UpstreamCase>& trials) {
  try {
    trials.push_back({&test, with_keys(base, options)});
  } catch (const InputError&) {
    return;  // the scheme's blocks do not fit these sizes
  }
}

std::vector<UpstreamCase> upstream_trials() {
  std::vector<UpstreamCase> trials;
  for (const UpstreamTest& test : upstream_tests()) {
    for (const std::string_view scheme : test.schemes) {
      const CaseLine base =
          parse_case_line(fmt::format("{} {} route=logits logits=normal data=normal", scheme, test.inputs));
      using Options = std::span<const std::string_view>;
      for (const std::string_view options : base.op == Op::Route ? Options(kRouterOptions) : kLayerOptions)
        add_trial(test, base, options, trials);
    }
  }
  return trials;
}

// The generator draws codes under one scale. Upstream quantizes drawn values, so its block scales vary a
// little.
std::shared_ptr<const ExpertStore> with_fitted_scales(const faulty::Call& call) {
  TensorMap stacked = stack_experts(*call.problem.experts);
  std::shared_ptr<const ExpertStore> store = stacked_experts(stacked);
  const Quantization& format = call.scheme.weights;
  for (int64_t expert = 0; expert < store->count() && format.blocked(); ++expert) {
    for (const auto& [name, cols] : {std::pair{"w13", call.layer.hidden}, {"w2", call.layer.intermediate}}) {
      const Matrix fitted =
          requantize_through_bf16(read_matrix(store->expert(expert), name, format, cols), format);
      for (const auto& [part, tensor] : write_weight(fitted, name, format))
        std::ranges::copy(tensor.bytes(), stacked.at(part)[expert].mutable_bytes().begin());
    }
  }
  return store;
}

// One case of one test. Memory is fresh, as a test's tensors mostly are, and each call is made once.
class UpstreamRun {
 public:
  explicit UpstreamRun(const UpstreamCase& trial) : test_(*trial.test), case_(generate(trial.line)) {}

  void try_fault(const faulty::Fault& fault, Reach& reach) {
    if (reach == Reach::Caught || !fault.applies(faulty::Call(case_.problem))) return;
    if (plain_.empty()) compute_without_fault();
    const TensorMap outputs = faulty::run_kernel(fault, faulty::Call(case_.problem));
    if (outputs == plain_) return;
    reach = catches(outputs) ? Reach::Caught : Reach::Tolerated;
  }

 private:
  void compute_without_fault() {
    Problem& problem = case_.problem;
    if (problem.experts) problem.experts = with_fitted_scales(faulty::Call(problem));
    plain_ = faulty::run_kernel(faulty::controls().front(), faulty::Call(problem));
  }

  // A test that fails a correct kernel too has caught nothing.
  bool catches(const TensorMap& outputs) {
    if (reference_.empty()) {
      // As upstream's references do, it quantizes as the scheme says and keeps the rest in fp32.
      Profile profile = faulty::Call(case_.problem).profile;
      profile.round = {RoundingPoint::Out};
      reference_ = run_op(case_.problem, profile);
    }
    return test_.passes(reference_, plain_) && !test_.passes(reference_, outputs);
  }

  const UpstreamTest& test_;
  Case case_;
  TensorMap plain_;
  TensorMap reference_;
};

}  // namespace

std::vector<UpstreamFindings> try_upstream_tests(const std::vector<const faulty::Fault*>& faults) {
  const std::vector<UpstreamCase> trials = upstream_trials();
  std::vector<UpstreamFindings> findings(faults.size());
  ProgressBar progress(std::ssize(trials));
  for (const UpstreamCase& trial : trials) {
    const Library library = trial.test->library;
    progress.show(&trial - trials.data(), kLibraryNames.name(library) + "'s tests");
    UpstreamRun run(trial);
    for (size_t i = 0; i < faults.size(); ++i)
      run.try_fault(*faults[i], findings[i].at(static_cast<size_t>(library)));
  }
  return findings;
}

}  // namespace moecheck
