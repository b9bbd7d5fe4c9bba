#include "harness/check/session.h"

#include <algorithm>
#include <set>
#include <thread>

#include "harness/diagnose/diagnosis.h"
#include "harness/ranks/group.h"
#include "harness/ranks/rank_results.h"
#include "harness/runs/plan.h"
#include "harness/worker/available_memory.h"
#include "harness/worker/call_failed.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reports/text.h"

namespace moecheck {
namespace {

SelectedCases check_and_select(const SessionOptions& options, Purpose purpose) {
  if (options.subjects.threads) set_thread_count(*options.subjects.threads);
  check_backend_names(options.subjects);
  return select_cases(options.selection, purpose);
}

std::vector<std::string> arguments_of(const SelectedCase& selected, const Case& test) {
  return selected.line ? std::vector{test.line} : selected.arguments;
}

std::string argument_text(std::vector<std::string> arguments) {
  if (arguments.front().starts_with('-')) arguments.front().insert(0, "./");
  return shell_command(arguments);
}

Run request_of(const SessionOptions& options, Purpose purpose, const SelectedCases& selected,
               const std::string& terms) {
  constexpr EnumNames<Purpose, 3> kKinds{"kind", {"check", "bench", "fuzz"}};
  return {.kind = kKinds.name(purpose),
          .suite = selected.suite,
          .ladder = selected.ladder,
          .seed = options.selection.seed.value_or(0),
          .plan = plan_hash(options, selected, terms)};
}

SelectedCase fitted(const SelectedCase& selected, const Subject& subject) {
  SelectedCase result = selected;
  const BackendDescription& backend = subject.backend.description();
  if (!selected.line || !selected.resizable) return result;
  try {
    result.line = round_up_sizes(*selected.line, {backend.hidden_multiple, backend.intermediate_multiple});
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

// A scheduler that ends a job signals its processes one by one. If the worker was only the first, this gives
// the signal time to end the run before a crash is logged.
void await_own_signal(const Result& result) {
  const auto says = [&](const char* text) { return result.message.find(text) != std::string::npos; };
  if (result.status == Status::Crash && (says("killed by SIGTERM") || says("killed by SIGKILL")))
    std::this_thread::sleep_for(std::chrono::seconds(2));
}

}  // namespace

Session::Session(SessionOptions options, Purpose purpose, std::string_view own_backend,
                 std::string_view terms)
    : options_(std::move(options)),
      wants_own_backend_(!own_backend.empty() && take_backend(options_.subjects, own_backend)),
      selected_(check_and_select(options_, purpose)),
      examiner_(weights_, ProfileChoice(options_.profile)),
      shrinker_(options_.shrink_seconds, backend_options(options_.subjects).timeouts.first_call),
      log_(options_.log,
           request_of(options_, purpose, selected_, fmt::format("{} {}", wants_own_backend_, terms))) {
  options_.subjects.ranks = selected_.ranks;
  std::vector<BackendRecord>& records = log_.run().backends;
  if (wants_own_backend_) records.push_back({.name = std::string(own_backend)});
  if (!wants_own_backend_ || !options_.subjects.backends.empty()) {
    subjects_ = start_subjects(options_.subjects, purpose != Purpose::Time, weights_, log_);
  }
  for (const Subject& subject : subjects_) {
    const BackendDescription& backend = subject.backend.description();
    std::ranges::find(records, backend.name, &BackendRecord::name)->file_hash =
        backend_file_hash(backend.spec);
  }
  if (purpose == Purpose::Fuzz) {
    log_.expect_many();
  } else {
    plan_jobs();
  }
}

// Every shard numbers all the jobs, and keeps its own.
void Session::plan_jobs() {
  const Shard& shard = options_.log.shard;
  std::vector<int64_t> owners(selected_.cases.size());
  if (shard.count > 1) {
    std::vector<Workload> workloads;
    std::ranges::transform(selected_.cases, std::back_inserter(workloads), estimate_workload);
    owners = assign_shards(workloads, shard.count);
  }
  // Rounding up to a backend's multiples may turn two lines into one.
  std::set<std::pair<const Subject*, std::string>> planned;
  int64_t order = 0;
  for (size_t i = 0; i < owners.size(); ++i) {
    const auto add = [&](Subject* subject, const SelectedCase& selected, const std::string& tactic) {
      if (owners[i] == shard.index) jobs_.push_back({order, subject, selected, tactic});
      ++order;
    };
    if (wants_own_backend_) add(nullptr, selected_.cases[i], "default");
    for (Subject& subject : subjects_) {
      const SelectedCase selected = fitted(selected_.cases[i], subject);
      if (selected.line && !planned.emplace(&subject, to_string(*selected.line)).second) continue;
      for (const std::string& tactic : subject.tactics) add(&subject, selected, tactic);
    }
  }
  if (jobs_.empty() && order > 0) log_.excuse_idleness();
  log_.expect(std::ssize(jobs_) * std::max<int64_t>(selected_.ranks, 1));
  std::erase_if(jobs_, [&](const Job& job) { return is_done(job) || skip_if_too_large(job); });
}

// Generating such a case would get the harness killed, and the run's other cases with it.
bool Session::skip_if_too_large(const Job& job) {
  const std::optional<CaseLine>& line = job.selected.line;
  try {
    if (line) require_memory(static_cast<int64_t>(bytes_to_start(*line)), "the inputs and outputs");
    return false;
  } catch (const CallFailed& failure) {
    const BackendDescription* backend =
        job.subject != nullptr ? &job.subject->backend.description() : nullptr;
    const bool has_scheme = line->op != Op::Route && line->op != Op::Activation;
    log_.add({.case_line = to_string(*line),
              .backend = backend != nullptr ? backend->name : log_.run().backends.front().name,
              .tactic = job.tactic,
              .device = backend != nullptr ? backend->device.name : "",
              .op = kOpNames.name(line->op),
              .scheme = has_scheme ? scheme_label(line->scheme) : "",
              .group = job.selected.group,
              .order = job.order,
              .status = failure.status(),
              .message = failure.what()});
    return true;
  }
}

bool Session::is_done(const Job& job) const {
  const Result* earlier = log_.earlier_result(job.order);
  if (earlier == nullptr && !log_.run().complete) return false;
  const auto without_rank = [&](const std::string& line) {
    return selected_.ranks > 0 ? to_string(parse_case_line(line)) : line;
  };
  if (earlier == nullptr || (job.subject != nullptr && earlier->tactic != plain_text(job.tactic)) ||
      (job.selected.line && without_rank(earlier->case_line) != to_string(*job.selected.line))) {
    refuse("cannot resume the run in {}: its backends had other tactics or size multiples",
           options_.log.out.string());
  }
  return true;
}

const Case& Session::start(const Job& job) {
  if (!current_ || !job.selected.line || current_->line != to_string(*job.selected.line)) {
    current_.reset();
    current_ = job.selected.line ? generate(*job.selected.line) : job.selected.loaded.value();
  }
  log_.announce(current_->line);
  return *current_;
}

std::vector<Result> Session::results_of(const Job& job, const Case& test, Examination examination) {
  Result& result = examination.result;
  result.order = job.order;
  result.group = job.selected.group;
  // Shrinking makes further calls, which may fail on other ranks.
  const RankGroup* group = job.subject != nullptr ? job.subject->backend.group() : nullptr;
  const Blame blame = group != nullptr ? group->blame() : Blame();
  if (is_failure(result.status)) {
    await_own_signal(result);
    diagnose(weights_->reuse(test), examination);
    const std::string arguments = argument_text(shrink_and_keep(job, test, examination));
    result.diagnosis->replay = replay_command(job.subject, examination) + " " + arguments;
  } else if (result.status == Status::Pass && !result.quantizers.empty()) {
    result.open_fit = {static_cast<bool>(test.problem.find("x_scale")),
                       replay_command(job.subject, examination),
                       argument_text(arguments_of(job.selected, test))};
  }
  if (selected_.ranks > 0) return results_of_ranks(weights_->reuse(test), examination, blame);
  return {std::move(result)};
}

// Returns the arguments that replay the failure: its file, else the shrunk case's, else those that selected
// it.
std::vector<std::string> Session::shrink_and_keep(const Job& job, const Case& test,
                                                  Examination& examination) {
  const std::optional<CaseLine>& line = job.selected.line;
  auto file = log_.keep_case(job.order, weights_->reuse(test), examination.outputs);
  if (job.subject != nullptr && line) {
    if (const auto shrunk = shrinker_.shrink(examiner_, job.subject->backend, *line, examination)) {
      examination.result.diagnosis->shrunk_case = shrunk->test.line;
      if (!file) file = log_.keep_case(job.order, shrunk->test, shrunk->outputs);
    }
  }
  if (file) return {file->string()};
  if (line) log_.keep_line(job.order, test.line);
  return arguments_of(job.selected, test);
}

// Without its cases.
std::string Session::replay_command(const Subject* subject, const Examination& examination) const {
  const Result& result = examination.result;
  const bool needs_timing = examination.timed && is_failure(result.status);
  std::vector<std::string> words{"moecheck", needs_timing ? "bench" : "check", "--backend",
                                 subject != nullptr ? subject->backend.description().spec : result.backend};
  if (subject != nullptr && subject->backend.description().tactics.size() > 1)
    words.insert(words.end(), {"--tactic", result.tactic});
  if (!options_.profile.empty()) words.insert(words.end(), {"--profile", options_.profile});
  if (selected_.ranks > 0) words.insert(words.end(), {"--ranks", std::to_string(selected_.ranks)});
  if (options_.subjects.device != 0)
    words.insert(words.end(), {"--device", std::to_string(options_.subjects.device)});
  if (result.status == Status::Timeout && options_.subjects.timeout) {
    words.insert(words.end(), {"--timeout", fmt::format("{}", *options_.subjects.timeout)});
  }
  return shell_command(words);
}

}  // namespace moecheck
