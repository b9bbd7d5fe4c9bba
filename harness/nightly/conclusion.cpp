#include "harness/nightly/conclusion.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "harness/exit_code.h"
#include "harness/nightly/child.h"
#include "harness/nightly/shards.h"
#include "reference/core/names.h"
#include "reports/command_words.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

// A year of times, and a month of the much larger checks.
constexpr size_t kNightsOfTimes = 365;
constexpr size_t kNightsOfChecks = 30;

class Conclusion {
 public:
  Conclusion(const Night& night, bool accept) : night_(night), accept_(accept) {}

  void run() {
    for (const std::string& kind : night_.settings().kinds) {
      fmt::print("== {}: results\n", kind);
      const size_t before = problems_.size();
      if (exists(night_.shards())) merge(kind);
      keeps_shards_ |= problems_.size() > before;
      if (problems_.size() == before) gate(kind);
    }
    if (!keeps_shards_) remove_all(night_.shards());
    update_dashboard();
    Words lines = problems_;
    if (const Words others = other_gpu_processes(night_); !others.empty())
      lines.push_back("Other processes used the GPUs that were timed: " + join(others, " "));
    night_.write_summary(problems_.empty(), lines);
    for (const std::string& line : lines) fmt::print("{}\n", line);
  }

 private:
  int run_program(Words words, const Words& more) const {
    words.insert(words.begin(), night_.settings().program);
    words.insert(words.end(), more.begin(), more.end());
    return Child(words).wait();
  }

  void merge(const std::string& kind) {
    const int64_t count = night_.settings().shards;
    Words results;
    for (int64_t index = 0; index < count; ++index) {
      const std::string name = shard_name(kind, index);
      if (const fs::path file = night_.shards() / name / "results.json"; exists(file))
        results.push_back(file.string());
      if (const std::optional<int> code = exit_code_of_shard(night_, kind, index);
          !code || !has_finished(*code)) {
        problems_.push_back(fmt::format("{}: shard {}/{} did not finish{}; see logs/{}.log", kind, index,
                                        count, code ? fmt::format(" (exit code {})", *code) : "", name));
      }
    }
    if (results.empty()) return problems_.push_back(kind + ": there are no results");
    const int code = run_program({"merge", "--out", (night_.folder() / kind).string()}, results);
    if (!has_finished(code)) problems_.push_back(kind + ": the shards could not be merged");
    // --resume can then try again where a backend did not start.
    keeps_shards_ |= code == static_cast<int>(ExitCode::NothingChecked);
  }

  // A history that is lost must not turn into a gate that compares with nothing, so no baseline is made
  // unasked.
  void gate(const std::string& kind) {
    const fs::path baseline = night_.history() / "baseline" / kind;
    if (!accept_ && !exists(baseline / "results.json"))
      return problems_.push_back(kind +
                                 ": there is no baseline; `--resume --accept` makes this night the first");
    Words words{"gate", baseline.string(), (night_.folder() / kind).string(), "--markdown",
                night_.gate_summary(kind).string()};
    if (accept_) words.emplace_back("--accept");
    if (const int code = run_program(words, night_.arguments("gate")); code != 0)
      problems_.push_back(fmt::format("{}: the gate did not pass (exit code {})", kind, code));
  }

  void add_latest_runs(const std::string& kind, size_t most, Words& runs) const {
    Words all;
    for (const fs::directory_entry& night : fs::directory_iterator(night_.folder().parent_path())) {
      if (const fs::path file = night.path() / kind / "results.json"; exists(file))
        all.push_back(file.string());
    }
    std::ranges::sort(all);
    std::ranges::copy(std::span(all).last(std::min(most, all.size())), std::back_inserter(runs));
  }

  void update_dashboard() {
    Words runs;
    add_latest_runs("check", kNightsOfChecks, runs);
    add_latest_runs("fuzz", kNightsOfChecks, runs);
    add_latest_runs("bench", kNightsOfTimes, runs);
    // The page shows the gates' verdicts, so it gets their baselines and their rules.
    Words words = only_options(night_.arguments("gate"), {"--known", "--threshold", "--noise"});
    for (const std::string& kind : night_.settings().kinds) {
      if (const fs::path baseline = night_.history() / "baseline" / kind / "results.json"; exists(baseline))
        words.push_back("--baseline=" + baseline.string());
    }
    words.insert(words.end(), runs.begin(), runs.end());
    const fs::path dashboard = night_.history() / "dashboard";
    if (runs.empty() || run_program({"report", "--out", dashboard.string()}, words) != 0)
      problems_.emplace_back("the dashboard was not written");
    // Each night's page can be made again from the runs.
    remove_all(dashboard / "earlier");
  }

  const Night& night_;
  bool accept_;
  Words problems_;
  bool keeps_shards_ = false;
};

}  // namespace

void conclude_night(const Night& night, bool accept) { Conclusion(night, accept).run(); }

}  // namespace moecheck
