#include "harness/selftest/mutation_run.h"

#include <algorithm>

#include "cases/generate/outline.h"
#include "harness/backend/worker_client.h"
#include "harness/check/examiner.h"
#include "harness/diagnose/stage_finder.h"
#include "harness/progress.h"
#include "harness/runs/selection.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

// A call with no tokens that takes this long will never end.
constexpr double kSecondsToHang = 3;
// The model kernel is slow on the suite `large`.
constexpr double kSecondsToCompute = 1200;

// Most faults stand for kernels that declare nothing, so only a scheme that was asked for may be a feature.
bool needs_other_feature(const CaseLine& line, const Selection& selection) {
  if (line.op != Op::MoeLayer) return line.op >= Op::Align;
  if (line.ranks > 0) return true;
  return std::ranges::any_of(features_of(outline_layer(line)), [&](const std::string& feature) {
    return selection.schemes.empty() || !is_scheme_name(feature);
  });
}

// Probes come first, since they catch most.
std::vector<SelectedCase> cheapest_first(const std::string& suite, Selection selection) {
  selection.suite = suite;
  std::vector<SelectedCase> cases = select_cases(selection, Purpose::Check).cases;
  std::ranges::stable_sort(cases, {}, [](const SelectedCase& selected) {
    const CaseCost cost = estimate_cost(selected.line.value());
    // Making a byte takes about as long as a few dozen products.
    return std::pair(!is_probe(selected.line->data),
                     cost.products + 32 * (cost.weight_bytes + cost.token_bytes));
  });
  return cases;
}

std::vector<Mutant> mutants_of(const faulty::Fault& fault, const std::vector<std::string>& schemes) {
  if (!fault.in_each_scheme) return {{&fault}};
  std::vector<Mutant> mutants;
  for (const std::string& scheme : schemes.empty() ? standard_scheme_names() : schemes) {
    // Large enough for every fault in a count.
    faulty::Call call(outline_layer(parse_case_line(scheme + " hidden=128 tokens=32768")));
    call.mutation = fault.mutation;
    if (fault.applies(call)) mutants.push_back({&fault, std::string(call.scheme.name)});
  }

  return mutants;
}

class MutationRunner {
 public:
  MutationRunner(MutationRun& mutations, const Selection& selection)
      : mutations_(mutations), selection_(selection) {}

  void run(const std::string& suite, const std::vector<SelectedCase>& lines) {
    ProgressBar progress(std::ssize(lines));
    for (int64_t done = 0; done < std::ssize(lines) && !all_caught(); ++done) {
      const CaseLine& line = lines[done].line.value();
      const bool is_opt_in = needs_other_feature(line, selection_);
      std::optional<Case> test;
      controls_.clear();
      for (Mutant& mutant : mutations_.faults) {
        if (mutant.proof || (!mutant.scheme.empty() && mutant.scheme != line.scheme.name)) continue;
        if (is_opt_in != (mutant.fault->stage == faulty::kDataPathStage)) continue;
        if (!test) test = generate(line);
        progress.show(done, suite + ": " + test->line);
        try_case(mutant, suite, lines[done], *test);
      }
    }
  }

 private:
  bool all_caught() const {
    return std::ranges::all_of(mutations_.faults,
                               [](const Mutant& mutant) { return mutant.proof.has_value(); });
  }

  Backend& backend_for(const faulty::Fault& fault) {
    std::optional<WorkerClient>& backend = fault.hangs       ? impatient_
                                           : fault.remembers ? undisturbed_
                                                             : patient_;
    if (backend) return *backend;
    const double seconds = fault.hangs ? kSecondsToHang : kSecondsToCompute;
    backend.emplace(locate_backend("faulty"), weights_,
                    BackendOptions{.timeouts = {.call = seconds, .first_call = seconds}});
    if (backend->description().availability != Availability::Ready)
      refuse("the backend faulty could not start: {}", backend->description().problem);
    return *backend;
  }

  void try_case(Mutant& mutant, const std::string& suite, const SelectedCase& selected, const Case& test) {
    const faulty::Fault& fault = *mutant.fault;
    Backend& backend = backend_for(fault);
    const Examination examination =
        examiner_.examine(backend, test, std::string(fault.name), selected.properties);
    const Result& result = examination.result;
    // The control must pass whatever the fault got as far as.
    const Properties reached = examination.breach ? selected.properties : Properties::None;
    if (result.status() != Status::Unsupported && result.status() != Status::Skipped) ++mutant.cases_run;
    if (!result.failed()) return;
    if (result.status() != (fault.hangs ? Status::Timeout : Status::Fail)) {
      mutations_.troubles.push_back(result);
    } else if (control_passes(backend, faulty::control_for(fault), test, reached)) {
      mutant.suite = suite;
      mutant.proof = result;
      if (fault.culprit != Culprit::Unknown && is_steady(fault.culprit))
        mutant.named = stages_.find(examiner_, backend, *selected.line, result);
    }
  }

  bool control_passes(Backend& backend, const faulty::Fault& control, const Case& test,
                      Properties properties) {
    const auto [known, is_new] = controls_.try_emplace({control.name, properties});
    if (is_new) {
      const Result result = examiner_.examine(backend, test, std::string(control.name), properties).result;
      if (result.failed()) mutations_.troubles.push_back(result);
      known->second = result.status() == Status::Pass;
    }
    return known->second;
  }

  MutationRun& mutations_;
  const Selection& selection_;
  std::shared_ptr<WeightCache> weights_ = std::make_shared<WeightCache>();
  Examiner examiner_{weights_, ProfileChoice()};
  std::optional<WorkerClient> patient_;
  std::optional<WorkerClient> impatient_;
  std::optional<WorkerClient> undisturbed_;  // which no other fault's stray write replaces
  StageFinder stages_;
  std::map<std::pair<std::string_view, Properties>, bool> controls_;  // whether each passed the present case
};

}  // namespace

MutationRun run_mutants(const std::vector<const faulty::Fault*>& faults,
                        const std::vector<std::string>& suites, const Selection& selection) {
  std::vector<std::vector<SelectedCase>> lines;
  lines.reserve(suites.size());
  for (const std::string& suite : suites) lines.push_back(cheapest_first(suite, selection));
  MutationRun mutations;
  for (const faulty::Fault* fault : faults)
    std::ranges::move(mutants_of(*fault, selection.schemes), std::back_inserter(mutations.faults));
  MutationRunner runner(mutations, selection);
  for (size_t i = 0; i < suites.size(); ++i) runner.run(suites[i], lines[i]);
  return mutations;
}

}  // namespace moecheck
