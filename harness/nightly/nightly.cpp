#include "harness/nightly/nightly.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <sys/file.h>

#include <algorithm>
#include <cstdlib>

#include "harness/backend/protocol/files.h"
#include "harness/nightly/child.h"
#include "harness/nightly/conclusion.h"
#include "harness/nightly/gpus.h"
#include "harness/nightly/shards.h"
#include "harness/nightly/slurm.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reports/text.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostDevices = 9999;

std::string commit_of_this_folder() {
  return join(lines_printed_by({"git", "describe", "--always", "--dirty"}).value_or(Words()), " ");
}

NightSettings settings_for(const NightlyOptions& options) {
  // Left to choose, moecheck would pass on the CPU alone on the night that the GPU's driver fails.
  if (options.backends.empty()) refuse("name what to test with --backend");
  if (options.gpus && options.slurm)
    refuse("--gpus is for this machine, and --slurm for a cluster: give one");
  const std::optional<int64_t> shards = options.slurm ? options.slurm : options.gpus;
  if (shards && (*shards < 1 || *shards > kMostDevices))
    refuse("--gpus and --slurm take a number from 1 to {}, not '{}'", kMostDevices, *shards);
  NightSettings settings{
      .program = fs::read_symlink("/proc/self/exe").string(),
      .folder = fs::current_path().string(),
      .backends = options.backends,
      .label = options.label.value_or("").empty() ? commit_of_this_folder() : options.label.value_or(""),
      .shards = shards ? *shards : count_gpus(),
      .on_slurm = options.slurm.has_value(),
      .gres = options.gres.value_or("gpu:1")};
  std::map<std::string, std::string> texts = options.arguments;
  texts.insert({{"check", "--suite nightly"},
                {"fuzz", "--seconds 600"},
                {"bench", "--suite grid"},
                {"gate", ""},
                {"sbatch", ""}});
  for (const auto& [command, text] : texts) settings.arguments[command] = split_words(text);
  for (const char* kind : {"check", "fuzz", "bench"}) {
    if (texts.at(kind) != "off") settings.kinds.emplace_back(kind);
  }
  if (settings.kinds.empty()) refuse("check, fuzz and bench are all off");
  Words& fuzz = settings.arguments["fuzz"];
  if (std::ranges::none_of(fuzz, [](const std::string& word) { return word.starts_with("--seed"); }))
    fuzz.insert(fuzz.end(), {"--seed", fmt::format("{:%Y%m%d}", fmt::gmtime(std::time(nullptr)))});
  return settings;
}

void check_resumable(const NightlyOptions& options, const fs::path& history) {
  if (!options.backends.empty() || options.label || options.gpus || options.slurm || options.gres ||
      options.arguments.size() > options.arguments.count("gate"))
    refuse("--resume keeps the night's own options, and takes only --accept and --gate");
  if (!exists(history / "latest")) refuse("{} holds no night to resume", history.string());
}

// The shards inherit it, so that any that outlive this process still keep another night out.
Descriptor lock_history(const fs::path& history) {
  std::error_code error;
  create_directories(history, error);
  Descriptor lock(open((history / ".lock").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0666));
  if (!lock) refuse("cannot write to {}", history.string());
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) refuse("another night is under way in {}", history.string());
  return lock;
}

Night resume_latest(const NightlyOptions& options, const fs::path& history) {
  Night night = Night::reopen(history / "latest");
  if (night.settings().on_slurm) {
    const std::optional<Words> jobs = slurm_jobs_of(night);
    if (jobs && !jobs->empty()) refuse("Slurm still has jobs of this night: {}", join(*jobs, " "));
  }
  if (options.arguments.contains("gate")) night.set_gate_arguments(split_words(options.arguments.at("gate")));
  night.mark_unfinished();
  return night;
}

ExitCode run_slurm_step(const NightlyOptions& options) {
  const Night night = Night::reopen(options.history);
  if (options.step == "conclude") {
    conclude_night(night, options.accept);
    return night.is_green() ? ExitCode::Passed : ExitCode::Failed;
  }
  const char* index = std::getenv("SLURM_ARRAY_TASK_ID");
  if (index == nullptr) refuse("--step is for the jobs that 'nightly --slurm' submits");
  run_shard_as_task(night, std::stoll(index));
  return ExitCode::Passed;
}

}  // namespace

ExitCode run_nightly(const NightlyOptions& options) {
  // Idle threads would otherwise spin on the cores of the other shards.
  setenv("OMP_WAIT_POLICY", "passive", 0);
  if (!options.step.empty()) return run_slurm_step(options);
  const fs::path history = weakly_canonical(fs::absolute(options.history));
  if (options.resume) check_resumable(options, history);
  const std::optional<NightSettings> settings =
      options.resume ? std::nullopt : std::optional(settings_for(options));
  const Descriptor lock = lock_history(history);
  const Night night = settings ? Night::begin(history, *settings) : resume_latest(options, history);
  catch_stop_signals();
  try {
    if (night.settings().on_slurm) {
      run_on_slurm(night, options.accept);
    } else {
      if (exists(night.shards())) run_shards_here(night);
      conclude_night(night, options.accept);
    }
  } catch (const NightStopped&) {
    if (night.settings().on_slurm) cancel_slurm_jobs(night);
    fmt::print("The night was stopped. --resume goes on from there.\n");
    return ExitCode::Failed;
  }
  fmt::print("The night is {}. See {} and {}\n", night.is_green() ? "green" : "RED",
             plain_text((night.folder() / "summary.md").string()),
             plain_text((history / "dashboard/report.html").string()));
  return night.is_green() ? ExitCode::Passed : ExitCode::Failed;
}

}  // namespace moecheck
