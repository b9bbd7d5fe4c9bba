#include "harness/selftest/mutation_run.h"

#include <algorithm>

#include "harness/backend/worker_client.h"
#include "harness/check/examiner.h"
#include "harness/progress.h"
#include "harness/runs/selection.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

// A call with no tokens that takes this long will never end.
constexpr double kSecondsToHang = 3;
// The model kernel is slow on the suite `large`.
constexpr double kSecondsToCompute = 1200;

std::vector<CaseLine> cheapest_first(const std::string& suite, std::optional<int64_t> seed) {
  std::vector<std::pair<double, CaseLine>> priced;
  for (const SelectedCase& selected : select_cases({.suite = suite, .seed = seed}, Purpose::Check).cases) {
    const CaseCost cost = estimate_cost(selected.line.value());
    // Making a byte takes about as long as a few dozen products.
    priced.emplace_back(cost.products + 32 * (cost.weight_bytes + cost.token_bytes), *selected.line);
  }
  std::ranges::stable_sort(priced, {}, [](const auto& entry) { return entry.first; });
  std::vector<CaseLine> lines;
  lines.reserve(priced.size());
  for (auto& [price, line] : priced) lines.push_back(std::move(line));
  return lines;
}

class MutationRunner {
 public:
  explicit MutationRunner(MutationRun& mutations) : mutations_(mutations) {}

  void run(const std::string& suite, const std::vector<CaseLine>& lines) {
    ProgressBar progress(std::ssize(lines));
    for (int64_t done = 0; done < std::ssize(lines) && !all_caught(); ++done) {
      const Case test = generate(lines[done]);
      progress.show(done, suite + ": " + test.line);
      controls_.clear();
      for (Mutant& mutant : mutations_.faults) {
        if (!mutant.proof) try_case(mutant, suite, test);
      }
    }
  }

 private:
  bool all_caught() const {
    return std::ranges::all_of(mutations_.faults,
                               [](const Mutant& mutant) { return mutant.proof.has_value(); });
  }

  Backend& backend_for(const faulty::Fault& fault) {
    std::optional<WorkerClient>& backend = fault.hangs ? impatient_ : patient_;
    if (backend) return *backend;
    const double seconds = fault.hangs ? kSecondsToHang : kSecondsToCompute;
    backend.emplace(locate_backend("faulty"), weights_,
                    BackendOptions{.timeouts = {.call = seconds, .first_call = seconds}});
    if (backend->description().availability != Availability::Ready)
      refuse("the backend faulty could not start: {}", backend->description().problem);
    return *backend;
  }

  void try_case(Mutant& mutant, const std::string& suite, const Case& test) {
    const faulty::Fault& fault = *mutant.fault;
    Backend& backend = backend_for(fault);
    const Examination examination = examiner_.examine(backend, test, std::string(fault.name));
    const Result& result = examination.result;
    // The control must pass whatever the fault got as far as.
    const Properties reached = examination.breach ? Properties::All : Properties::None;
    if (result.status() != Status::Unsupported && result.status() != Status::Skipped) ++mutant.cases_run;
    if (!result.failed()) return;
    if (result.status() != (fault.hangs ? Status::Timeout : Status::Fail)) {
      mutations_.troubles.push_back(result);
    } else if (control_passes(backend, faulty::control_for(fault), test, reached)) {
      mutant.suite = suite;
      mutant.proof = result;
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
  std::shared_ptr<WeightCache> weights_ = std::make_shared<WeightCache>();
  Examiner examiner_{weights_, ProfileChoice()};
  std::optional<WorkerClient> patient_;
  std::optional<WorkerClient> impatient_;
  std::map<std::pair<std::string_view, Properties>, bool> controls_;  // whether each passed the present case
};

}  // namespace

MutationRun run_mutants(const std::vector<const faulty::Fault*>& faults,
                        const std::vector<std::string>& suites, std::optional<int64_t> seed) {
  std::vector<std::vector<CaseLine>> lines;
  lines.reserve(suites.size());
  for (const std::string& suite : suites) lines.push_back(cheapest_first(suite, seed));
  MutationRun mutations;
  for (const faulty::Fault* fault : faults) mutations.faults.push_back({fault});
  MutationRunner runner(mutations);
  for (size_t i = 0; i < suites.size(); ++i) runner.run(suites[i], lines[i]);
  return mutations;
}

}  // namespace moecheck
