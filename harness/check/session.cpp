#include "harness/check/session.h"

#include <algorithm>

#include "harness/diagnose/diagnosis.h"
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

}  // namespace

Case load_case(const SelectedCase& selected) {
  return selected.line ? generate(*selected.line) : selected.loaded.value();
}

Session::Session(SessionOptions options, Purpose purpose, std::string_view own_backend)
    : options_(std::move(options)),
      wants_own_backend_(!own_backend.empty() && take_backend(options_.subjects, own_backend)),
      selected_(check_and_select(options_, purpose)),
      examiner_(weights_, ProfileChoice(options_.profile)),
      shrinker_(options_.shrink_seconds, backend_options(options_.subjects).timeouts.first_call),
      log_(options_.log) {
  Run& run = log_.run();
  run.kind = purpose == Purpose::Check ? "check" : (purpose == Purpose::Time ? "bench" : "fuzz");
  run.suite = selected_.suite;
  run.ladder = selected_.ladder;
  run.seed = options_.selection.seed.value_or(0);
  if (wants_own_backend_) run.backends.push_back({.name = std::string(own_backend)});
  if (!wants_own_backend_ || !options_.subjects.backends.empty()) {
    subjects_ = start_subjects(options_.subjects, purpose != Purpose::Time, weights_, log_);
  }
  if (purpose == Purpose::Fuzz) {
    log_.expect_many();
    return;
  }
  size_t results_per_case = wants_own_backend_ ? 1 : 0;
  for (const Subject& subject : subjects_) results_per_case += subject.tactics.size();
  log_.expect(static_cast<int64_t>(results_per_case * selected_.cases.size()));
}

SelectedCase Session::fitted(const SelectedCase& selected, const Subject& subject) const {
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

void Session::record(Subject* subject, const SelectedCase& selected, const Case& test,
                     Examination examination) {
  Result& result = examination.result;
  result.group = selected.group;
  std::vector<std::string> arguments = require_one_quantizer(result, selected, test);
  if (is_failure(result.status)) {
    diagnose(weights_->reuse(test), examination);
    if (arguments.empty()) arguments = shrink_and_keep(subject, selected, test, examination);
    result.diagnosis->replay = replay_command(subject, result, std::move(arguments));
  }
  log_.add(std::move(result));
}

// Returns the arguments that replay the failure: its file, else the shrunk case's, else those that selected
// it.
std::vector<std::string> Session::shrink_and_keep(Subject* subject, const SelectedCase& selected,
                                                  const Case& test, Examination& examination) {
  std::optional<std::filesystem::path> file = log_.keep_case(weights_->reuse(test), examination.outputs);
  if (subject != nullptr && selected.line) {
    if (const auto shrunk = shrinker_.shrink(examiner_, subject->backend, *selected.line, examination)) {
      examination.result.diagnosis->shrunk_case = shrunk->test.line;
      if (!file) file = log_.keep_case(shrunk->test, shrunk->outputs);
    }
  }
  if (file) return {file->string()};
  if (selected.line) log_.keep_line(test.line);
  return arguments_of(selected, test);
}

// Variants differ by more than the bound, so a kernel that fits a different one on each case has none. Such a
// failure takes several cases to show, whose arguments are returned.
std::vector<std::string> Session::require_one_quantizer(Result& result, const SelectedCase& selected,
                                                        const Case& test) {
  if (result.status != Status::Pass || result.quantizers.empty()) return {};
  const std::string key = fmt::format("{}\n{}\n{}\n{}\n{}", result.backend, result.tactic, result.op,
                                      result.scheme, static_cast<bool>(test.problem.find("x_scale")));
  const auto [entry, is_first] = fitting_quantizers_.try_emplace(key, result.quantizers);
  QuantizerFit& so_far = entry->second;
  QuantizerFit common = so_far;
  const size_t ruled_out = std::erase_if(common.names, [&](const std::string& name) {
    return std::ranges::count(result.quantizers, name) == 0;
  });
  if (is_first || ruled_out > 0)
    std::ranges::copy(arguments_of(selected, test), std::back_inserter(common.witnesses));
  if (!common.names.empty()) {
    so_far = std::move(common);
    return {};
  }
  result.status = Status::Fail;
  result.measurement.reset();
  result.message = fmt::format(
      "no one quantizer fits all its cases: this one fits {}, and those before it {}; if that is "
      "by design, declare x_quant and act_quant for each case",
      join(result.quantizers, ", "), join(so_far.names, ", "));
  return common.witnesses;
}

std::string Session::replay_command(const Subject* subject, const Result& result,
                                    std::vector<std::string> arguments) const {
  std::vector<std::string> words{"moecheck", "check", "--backend",
                                 subject != nullptr ? subject->backend.description().spec : result.backend};
  if (subject != nullptr && subject->backend.description().tactics.size() > 1)
    words.insert(words.end(), {"--tactic", result.tactic});
  if (!options_.profile.empty()) words.insert(words.end(), {"--profile", options_.profile});
  if (options_.subjects.device != 0)
    words.insert(words.end(), {"--device", std::to_string(options_.subjects.device)});
  if (result.status == Status::Timeout && options_.subjects.timeout) {
    words.insert(words.end(), {"--timeout", fmt::format("{}", *options_.subjects.timeout)});
  }
  if (arguments.front().starts_with('-')) arguments.front().insert(0, "./");
  words.insert(words.end(), arguments.begin(), arguments.end());
  return shell_command(words);
}

}  // namespace moecheck
