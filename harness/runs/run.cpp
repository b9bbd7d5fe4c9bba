#include "harness/runs/run.h"

#include <algorithm>
#include <csignal>
#include <set>
#include <thread>

#include "harness/backend/available_memory.h"
#include "harness/backend/call_failed.h"
#include "harness/backend/limits.h"
#include "harness/backend/protocol/files.h"
#include "harness/diagnose/rank_results.h"
#include "harness/ranks/group.h"
#include "harness/runs/plan_hash.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/exchange/kernel_form.h"
#include "reports/text.h"

namespace moecheck {
namespace {

SelectedCases check_and_select(const RunRequest& options, Purpose purpose) {
  if (options.backends.threads) set_thread_count(*options.backends.threads);
  check_backend_names(options.backends);
  return select_cases(options.selection, purpose);
}

StoredRun request_of(const RunRequest& options, Purpose purpose, const SelectedCases& selected,
                     const std::string& terms) {
  constexpr EnumNames<Purpose, 3> kKinds{"kind", {"check", "bench", "fuzz"}};
  return {.kind = kKinds.name(purpose),
          .suite = selected.suite,
          .ladder = selected.ladder,
          .seed = options.selection.seed.value_or(0),
          .plan = plan_hash(options, selected, terms),
          .named = selected.named};
}

SelectedCase fitted(const SelectedCase& selected, const BackendUnderTest& tested) {
  SelectedCase result = selected;
  const BackendDescription& backend = tested.backend->description();
  if (!selected.line || !selected.resizable) return result;
  try {
    result.line = round_up_sizes(within_limits(*selected.line, backend.limits), multiples_of(backend));
  } catch (const InputError&) {
    return selected;  // no such case exists, so the backend gets to refuse the one that does
  }
  return result;
}

// What generate() makes at once, and the copies of it that a call takes. Experts are made later, one by one.
double bytes_to_start(CaseLine line) {
  line.ep.size = line.experts;
  const CaseCost cost = estimate_cost(line);
  return 3 * cost.token_bytes + cost.weight_bytes;
}

// A scheduler that ends a job signals its processes one by one. If the worker, its supervisor or its launcher
// was only the first, this gives the signal time to end the run before a crash is logged.
void await_own_signal(const Failure& failure) {
  using enum cause::ProcessEnding::How;
  const auto* death = std::get_if<cause::Death>(&failure.cause);
  if (death == nullptr) return;
  const auto [how, number] = death->ending;
  if (how == WithSupervisor || how == WithLauncher ||
      (how == Killed && (number == SIGTERM || number == SIGKILL)))
    std::this_thread::sleep_for(std::chrono::seconds(2));
}

std::string backend_option(const std::string& name) { return "--backend " + shell_word(name); }
std::string tactic_option(const std::string& name) { return "--tactic " + shell_word(name); }

bool names_tactic(const BackendChoice& options, const std::string& tactic) {
  return std::ranges::any_of(options.tactics,
                             [&](const std::string& name) { return same_name(name, tactic); });
}

}  // namespace

Run::Run(RunRequest options, Purpose purpose, std::string_view own_backend, std::string_view terms)
    : options_(std::move(options)),
      wants_own_backend_(!own_backend.empty() && take_backend(options_.backends, own_backend)),
      selected_(check_and_select(options_, purpose)),
      examiner_(weights_, ProfileChoice(options_.profile)),

      log_(options_.log,
           request_of(options_, purpose, selected_, fmt::format("{} {}", wants_own_backend_, terms))),
      inquiry_(examiner_, log_, options_.shrink_seconds,
               backend_options(options_.backends).timeouts.first_call) {
  options_.backends.ranks = selected_.ranks;
  std::vector<BackendRecord>& records = log_.run().backends;
  if (wants_own_backend_) records.push_back({.name = std::string(own_backend)});
  if (!wants_own_backend_ || !options_.backends.backends.empty()) {
    backends_ = start_backends(options_.backends, purpose != Purpose::Time, weights_, log_);
  }
  for (BackendUnderTest& tested : backends_) {
    const BackendDescription& backend = tested.backend->description();
    std::ranges::find(records, backend.name, &BackendRecord::name)->file_hash =
        backend_file_hash(backend.spec);
    note_loaded_code(tested);
  }
  name_backends();
  if (purpose == Purpose::Fuzz) {
    log_.expect_many();
  } else {
    plan_jobs();
  }
}

void Run::name_backends() {
  std::vector<std::string>& named = log_.run().named;
  if (wants_own_backend_) named.push_back(backend_option(log_.run().backends.front().name));
  for (const BackendUnderTest& tested : backends_) {
    if (!options_.backends.backends.empty())
      named.push_back(backend_option(tested.backend->description().name));
    for (const std::string& tactic : tested.tactics) {
      if (names_tactic(options_.backends, tactic)) named.push_back(tactic_option(tactic));
    }
  }
  std::ranges::sort(named);
  named.erase(std::ranges::unique(named).begin(), named.end());
}

// Only a file counts as changed: a library that compiles kernels may add sources to its own folder.
void Run::note_loaded_code(BackendUnderTest& tested) {
  const std::string& name = tested.backend->description().name;
  auto& known = std::ranges::find(log_.run().backends, name, &BackendRecord::name)->loaded;
  for (const auto& [path, hash] : tested.backend->loaded_code()) {
    const auto [entry, is_new] = known.try_emplace(path, hash);
    if (is_new) log_.touch_header();
    if (std::error_code unusable; entry->second != hash && std::filesystem::is_regular_file(path, unusable))
      log_.add_unmet({UnmetKind::CodeChanged, name, path});
  }
}

Device& Run::device_of(const BackendUnderTest& tested) {
  const BackendDescription& backend = tested.backend->description();
  const size_t known = log_.run().devices.size();
  enter_device(log_.run(), backend);
  if (log_.run().devices.size() > known) log_.touch_header();
  return *std::ranges::find(log_.run().devices, backend.device.name, &Device::name);
}

// Every shard numbers all the jobs, and keeps its own.
void Run::plan_jobs() {
  const Shard& shard = options_.log.shard;
  std::vector<int64_t> owners(selected_.cases.size());
  if (shard.count > 1) {
    std::vector<Workload> workloads;
    std::ranges::transform(selected_.cases, std::back_inserter(workloads), estimate_workload);
    owners = assign_shards(workloads, shard.count);
    for (size_t i = 1; i < owners.size(); ++i) {
      if (selected_.cases[i].follows_previous) owners[i] = owners[i - 1];
    }
  }
  // Rounding up to a backend's multiples may turn two lines into one.
  std::set<std::pair<const BackendUnderTest*, std::string>> planned;
  int64_t order = 0;
  for (size_t i = 0; i < owners.size(); ++i) {
    const bool in_sequence = selected_.cases[i].follows_previous ||
                             (i + 1 < owners.size() && selected_.cases[i + 1].follows_previous);
    const auto add = [&](BackendUnderTest* tested, const SelectedCase& selected, const std::string& tactic) {
      if (owners[i] == shard.index) jobs_.push_back({order, tested, selected, tactic, in_sequence});
      ++order;
    };
    if (wants_own_backend_) add(nullptr, selected_.cases[i], "default");
    for (BackendUnderTest& tested : backends_) {
      const SelectedCase selected = fitted(selected_.cases[i], tested);
      if (selected.line && !planned.emplace(&tested, to_string(*selected.line)).second) continue;
      for (const std::string& tactic : tested.tactics_for(selected)) add(&tested, selected, tactic);
    }
  }
  if (jobs_.empty() && order > 0) log_.excuse_idleness();
  log_.expect(std::ssize(jobs_) * std::max<int64_t>(selected_.ranks, 1));
  std::erase_if(jobs_, [&](const Job& job) { return is_done(job) || skip_if_too_large(job); });
}

// Generating such a case would get the harness killed, and the run's other cases with it.
bool Run::skip_if_too_large(const Job& job) {
  const std::optional<CaseLine>& line = job.selected.line;
  try {
    if (line) require_memory(static_cast<int64_t>(bytes_to_start(*line)), "the inputs and outputs");
    return false;
  } catch (const CallFailed& failure) {
    skip(job, failure.outcome());
    return true;
  }
}

Result Run::blank_result_of(const Job& job) const {
  const BackendDescription* backend = job.tested != nullptr ? &job.tested->backend->description() : nullptr;
  const std::string name = backend != nullptr ? backend->name : log_.run().backends.front().name;
  const std::string device = backend != nullptr ? backend->device.name : "";
  Result result{.backend = name, .tactic = job.tactic, .device = device};
  if (const std::optional<CaseLine>& line = job.selected.line) {
    result.case_line = to_string(*line);
    result.op = kernel_op_name(line->op, line->packing());
    if (has_scheme(line->op)) result.scheme = scheme_label(line->scheme);
    result.rows = line->tokens;
  } else {
    result = blank_result(*job.selected.loaded, name, job.tactic, device);
  }
  result.group = job.selected.group;
  result.order = job.order;
  result.answers = job.selected.answers;
  for (const std::string& option : {backend_option(name), tactic_option(job.tactic)}) {
    if (std::ranges::binary_search(log_.run().named, option)) result.answers.push_back(option);
  }
  return result;
}

void Run::skip(const Job& job, Outcome outcome) {
  Result result = blank_result_of(job);
  result.outcome = std::move(outcome);
  log_.add(std::move(result));
}

bool Run::has_given_up(const BackendUnderTest& tested) {
  const std::optional<Unmet> given_up = hangs_.verdict_on({.backend = tested.backend->description().name});
  if (given_up) log_.add_unmet(*given_up);
  return given_up.has_value();
}

bool Run::perform(const Job& job, const std::function<Examination(const Case&)>& examine, bool logs_refusal,
                  std::optional<HeadStart> start) {
  if (const std::optional<Unmet> given_up = hangs_.verdict_on(blank_result_of(job))) {
    log_.add_unmet(*given_up);
    if (logs_refusal) skip(job, Skipped{unmet_text(*given_up)});
    return false;
  }
  std::vector<Result> results;
  try {
    if (start) current_ = std::move(start->test);
    const Case& test = case_of(job);
    Examination examination = start ? std::move(start->examination) : examine(test);
    if (!logs_refusal && examination.result.status() == Status::Unsupported) return false;
    hangs_.add(examination.result);
    if (options_.identifies && job.tested != nullptr && !job.in_sequence &&
        !(start && start->is_strengthened))
      inference_.strengthen(*job.tested->backend, weights_->reuse(test), examiner_.profiles(), examination);
    const bool was_given = job.tested != nullptr && examination.acceptance.ok();
    results = results_of(job, test, examine, std::move(examination));
    if (was_given) inquiry_.note(*job.tested->backend, job.tactic, job.selected);
  } catch (const std::exception& error) {
    if (!is_lack_of_memory(error)) throw;
    current_.reset();
    skip(job, Skipped{"the host ran out of memory"});
    return true;
  }
  if (job.tested != nullptr) {
    device_of(*job.tested);
    note_loaded_code(*job.tested);
  }
  const size_t count = results.size();
  log_.add(std::move(results));
  has_failed_ |= std::ranges::any_of(std::span(log_.run().results).last(count), &Result::failed);
  return true;
}

bool Run::must_stop() {
  if (!options_.stops_at_failure || !has_failed_) return false;
  log_.cut_short();
  return true;
}

bool Run::is_done(const Job& job) const {
  const Result* earlier = log_.earlier_result(job.order);
  if (earlier == nullptr && !log_.run().complete) return false;
  const auto without_rank = [&](const std::string& line) {
    return selected_.ranks > 0 ? to_string(parse_case_line(line)) : line;
  };
  if (earlier == nullptr || (job.tested != nullptr && earlier->tactic != plain_text(job.tactic)) ||
      (job.selected.line && without_rank(earlier->case_line) != to_string(*job.selected.line))) {
    refuse("cannot resume the run in {}: its backends had other tactics or size multiples",
           options_.log.out.string());
  }
  return true;
}

const Case& Run::case_of(const Job& job) {
  if (!current_ || !job.selected.line || current_->line != to_string(*job.selected.line)) {
    current_.reset();
    current_ = job.selected.line ? generate(*job.selected.line) : job.selected.loaded.value();
  }
  log_.announce(current_->line);
  return *current_;
}

std::vector<Result> Run::results_of(const Job& job, const Case& test, const ReplayTrials::Examine& examine,
                                    Examination examination) {
  Result& result = examination.result;
  result.order = job.order;
  result.group = job.selected.group;
  result.answers = blank_result_of(job).answers;
  // Shrinking makes further calls, which may fail on other ranks.
  const auto* group =
      job.tested != nullptr ? dynamic_cast<const RankGroup*>(job.tested->backend.get()) : nullptr;
  const FailureOrigin origin = group != nullptr ? group->origin() : FailureOrigin();
  if (result.failed()) {
    await_own_signal(*result.failure());
    inquiry_.inquire({job.order, job.tested != nullptr ? job.tested->backend.get() : nullptr, job.selected,
                      weights_->reuse(test), examine, replay_command(job.tested, examination), may_copy(job)},
                     examination);
  } else if (result.status() == Status::Pass && !result.quantizers.empty()) {
    result.open_fit = {static_cast<bool>(test.problem.find("x_scale")),
                       replay_command(job.tested, examination), argument_text(job.selected)};
  }
  if (selected_.ranks > 0) return results_of_ranks(weights_->reuse(test), examination, origin);
  return {std::move(result)};
}

// Run folders are uploaded and shared, so a user's weights and activations stay where they are. A file in the
// folder itself is copied, since it has moved with the earlier run.
bool Run::may_copy(const Job& job) const {
  if (job.selected.line || options_.log.keep_data) return true;
  std::error_code missing;
  const std::filesystem::path folder = weakly_canonical(options_.log.out / "failures", missing);
  return weakly_canonical(std::filesystem::path(job.selected.arguments.front()), missing).parent_path() ==
         folder;
}

// Without its cases.
std::string Run::replay_command(const BackendUnderTest* tested, const Examination& examination) const {
  const Result& result = examination.result;
  const bool needs_timing = examination.timed && result.failed();
  std::vector<std::string> words{"moecheck", needs_timing ? "bench" : "check", "--backend",
                                 tested != nullptr ? tested->backend->description().spec : result.backend};
  if (tested != nullptr && has_tactics(tested->backend->description()))
    words.insert(words.end(), {"--tactic", result.tactic});
  if (!options_.profile.empty()) words.insert(words.end(), {"--profile", options_.profile});
  if (selected_.ranks > 0) words.insert(words.end(), {"--ranks", std::to_string(selected_.ranks)});
  if (options_.backends.device != 0)
    words.insert(words.end(), {"--device", std::to_string(options_.backends.device)});
  if (result.status() == Status::Timeout && options_.backends.timeout) {
    words.insert(words.end(), {"--timeout", fmt::format("{}", *options_.backends.timeout)});
  }
  return shell_command(words);
}

}  // namespace moecheck
