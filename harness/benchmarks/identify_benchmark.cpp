// How often identify finds a drawn legal profile: identify_benchmark [COUNT [FIRST_SEED]].
// Fails if fewer than 95% are found, or if a profile that was claimed is wrong on fresh data.
#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <map>

#include "cases/files/json.h"
#include "harness/tests/support/identify_trial.h"

namespace moecheck {
namespace {

struct Score {
  int64_t drawn = 0;
  int64_t exact = 0;
};
using Coverage = std::map<std::string, std::map<std::string, Score>>;

void cover(Coverage& coverage, const IdentifyTrial& trial, bool exact) {
  const auto count = [&](const std::string& field, const std::string& value) {
    Score& score = coverage[field][value];
    ++score.drawn;
    score.exact += exact ? 1 : 0;
  };
  count("scheme", std::string(trial.line.scheme.name));
  const Params fields = to_params(trial.truth);
  for (const auto& [key, value] : fields.entries()) {
    if (key == "format" || key == "name") continue;
    if (key == "round") {
      for (const std::string& point : fields.list(key)) count(key, point);
    } else {
      count(key.substr(key.find('.') + 1), to_string(value));
    }
  }
}

void print_miss(int64_t seed, const IdentifyTrial& trial) {
  fmt::print("seed {}: {}: {}\n  drawn {}\n  found {}\n", seed,
             trial.claimed() ? fmt::format("WRONG on {} fresh outputs", trial.fresh_differing) : "not found",
             to_string(trial.line), to_json_text(to_params(trial.truth)),
             to_json_text(to_params(trial.identification.profile)));
  for (const ProbeTally& tally : trial.identification.tallies) {
    if (tally.differing > 0)
      fmt::print("  {}: {} of {} differ\n", tally.name, tally.differing, tally.outputs);
  }
  std::fflush(stdout);
}

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

int measure(int64_t count, int64_t first_seed) {
  Coverage coverage;
  int64_t exact = 0;
  int64_t wrong = 0;
  int64_t outputs = 0;
  int64_t calls = 0;
  for (int64_t seed = first_seed; seed < first_seed + count; ++seed) {
    const IdentifyTrial trial = run_identify_trial(seed);
    const bool right = trial.claimed() && trial.fresh_differing == 0;
    exact += right ? 1 : 0;
    wrong += trial.claimed() && !right ? 1 : 0;
    outputs += trial.fresh_outputs;
    calls += trial.identification.calls;
    cover(coverage, trial, right);
    if (!right) print_miss(seed, trial);
    fmt::print(stderr, "{} of {} done, {:.1f} CPU-seconds\n", seed - first_seed + 1, count, cpu_seconds());
  }
  fmt::print("Found of drawn, by field:\n");
  for (const auto& [field, values] : coverage) {
    fmt::print("  {}:", field);
    for (const auto& [value, score] : values) fmt::print(" [{}] {}/{}", value, score.exact, score.drawn);
    fmt::print("\n");
  }
  fmt::print(
      "{} of {} bit-exact on {} fresh outputs, {} claimed wrongly; {} calls and {:.2f} CPU-seconds each\n",
      exact, count, outputs, wrong, calls / count, cpu_seconds() / static_cast<double>(count));
  return wrong == 0 && exact * 100 >= count * 95 ? 0 : 1;
}

}  // namespace
}  // namespace moecheck

int main(int argc, char** argv) {
  const int64_t count = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 200;
  const int64_t first_seed = argc > 2 ? std::strtoll(argv[2], nullptr, 10) : 0;
  if (count < 1 || count > 1'000'000 || first_seed < 0 || first_seed > 1'000'000'000) {
    std::fputs("usage: identify_benchmark [COUNT [FIRST_SEED]]\n", stderr);
    return 2;
  }
  try {
    return moecheck::measure(count, first_seed);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
