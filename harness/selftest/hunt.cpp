#include "harness/selftest/hunt.h"

#include <algorithm>

#include "harness/check/examiner.h"
#include "harness/check/selection.h"
#include "harness/commands/progress.h"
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

class Hunter {
 public:
  explicit Hunter(Hunt& hunt) : hunt_(hunt) {}

  void run(const std::string& suite, const std::vector<CaseLine>& lines) {
    ProgressBar progress(std::ssize(lines));
    for (int64_t done = 0; done < std::ssize(lines) && !all_caught(); ++done) {
      const Case test = generate(lines[done]);
      progress.show(done, suite + ": " + test.line);
      controls_.clear();
      for (Hunted& hunted : hunt_.faults) {
        if (!hunted.proof) try_case(hunted, suite, test);
      }
    }
  }

 private:
  bool all_caught() const {
    return std::ranges::all_of(hunt_.faults, [](const Hunted& hunted) { return hunted.proof.has_value(); });
  }

  Backend& backend_for(const faulty::Fault& fault) {
    std::optional<Backend>& backend = fault.hangs ? impatient_ : patient_;
    if (backend) return *backend;
    const double seconds = fault.hangs ? kSecondsToHang : kSecondsToCompute;
    backend.emplace(locate_backend("faulty"), weights_,
                    BackendOptions{.timeouts = {.call = seconds, .first_call = seconds}});
    if (backend->description().availability != Availability::Ready)
      refuse("the backend faulty could not start: {}", backend->description().problem);
    return *backend;
  }

  void try_case(Hunted& hunted, const std::string& suite, const Case& test) {
    const faulty::Fault& fault = *hunted.fault;
    Backend& backend = backend_for(fault);
    const Examination examination = examiner_.examine(backend, test, std::string(fault.name));
    const Result& result = examination.result;
    // The control must pass whatever the fault got as far as.
    const Properties reached = examination.breach ? Properties::All : Properties::None;
    if (result.status() != Status::Unsupported && result.status() != Status::Skipped) ++hunted.cases_run;
    if (!result.failed()) return;
    if (result.status() != (fault.hangs ? Status::Timeout : Status::Fail)) {
      hunt_.troubles.push_back(result);
    } else if (control_passes(backend, faulty::control_for(fault), test, reached)) {
      hunted.suite = suite;
      hunted.proof = result;
    }
  }

  bool control_passes(Backend& backend, const faulty::Fault& control, const Case& test,
                      Properties properties) {
    const auto [known, is_new] = controls_.try_emplace({control.name, properties});
    if (is_new) {
      const Result result = examiner_.examine(backend, test, std::string(control.name), properties).result;
      if (result.failed()) hunt_.troubles.push_back(result);
      known->second = result.status() == Status::Pass;
    }
    return known->second;
  }

  Hunt& hunt_;
  std::shared_ptr<WeightCache> weights_ = std::make_shared<WeightCache>();
  Examiner examiner_{weights_, ProfileChoice()};
  std::optional<Backend> patient_;
  std::optional<Backend> impatient_;
  std::map<std::pair<std::string_view, Properties>, bool> controls_;  // whether each passed the present case
};

}  // namespace

Hunt hunt_faults(const std::vector<const faulty::Fault*>& faults, const std::vector<std::string>& suites,
                 std::optional<int64_t> seed) {
  std::vector<std::vector<CaseLine>> lines;
  lines.reserve(suites.size());
  for (const std::string& suite : suites) lines.push_back(cheapest_first(suite, seed));
  Hunt hunt;
  for (const faulty::Fault* fault : faults) hunt.faults.push_back({fault});
  Hunter hunter(hunt);
  for (size_t i = 0; i < suites.size(); ++i) hunter.run(suites[i], lines[i]);
  return hunt;
}

}  // namespace moecheck
