#include "reports/kernels.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "reports/text.h"

namespace moecheck {
namespace {

using Results = std::vector<const Result*>;
using KernelKey = std::tuple<std::string, std::string, std::string>;

KernelKey key_of(const Result& result) { return {result.device, result.scheme, subject_of(result)}; }

// A call that crashed could not say what ran. If the tactic only ever ran one thing, it was that.
std::map<std::string, Results> by_implementation(const Results& results) {
  std::map<std::string, Results> parts;
  for (const Result* result : results) parts[result->implementation].push_back(result);
  return parts.size() == 2 && parts.contains("")
             ? std::map<std::string, Results>{{parts.rbegin()->first, results}}
             : parts;
}

KernelRow kernel_row(const std::string& implementation, const Results& results) {
  KernelRow row{results.front(), implementation};
  double log_shares = 0;
  int64_t timed = 0;
  for (const Result* result : results) {
    const auto count = result->failed() ? &PassCount::failed : &PassCount::passed;
    ++(row.all.*count);
    for (const LayerOption option : result->options) ++(row.by_option[option].*count);
    if (const std::optional<Measurement>& time = result->measurement;
        time && time->floor_us > 0 && time->median_us > 0) {
      log_shares += std::log(time->floor_us.value_or(0) / time->median_us);
      ++timed;
    }
  }
  for (const Verdict verdict : {Verdict::BitExact, Verdict::Lattice, Verdict::Probe, Verdict::Bounded}) {
    if (std::ranges::any_of(results,
                            [&](const Result* r) { return !r->failed() && r->outcome.verdict() == verdict; }))
      row.weakest = verdict;
  }
  if (timed > 0) row.share_of_roofline = std::exp(log_shares / static_cast<double>(timed));
  return row;
}

std::string tally_cell(const PassCount& tally) {
  return tally.failed == 0 ? with_commas(tally.passed)
                           : fmt::format("FAIL {}/{}", tally.failed, tally.failed + tally.passed);
}

std::string or_dash(const std::string& text) { return text.empty() ? "-" : text; }

// Two tactics that name one implementation run the same code.
bool is_same_kernel(const Result& a, const Result& b) {
  return std::tie(a.device, a.scheme, a.backend) == std::tie(b.device, b.scheme, b.backend) &&
         (a.tactic == b.tactic || (!a.implementation.empty() && a.implementation == b.implementation));
}

struct Choice {
  const Result* timed = nullptr;
  bool is_wrong = false;             // it failed a case that has no option but those of this one
  std::set<LayerOption> fails_with;  // the further options of its other failures
};

Choice choice_of(const Result& timed, const Results& failures) {
  Choice choice{&timed};
  for (const Result* failure : failures) {
    if (!is_same_kernel(timed, *failure)) continue;
    std::vector<LayerOption> further;
    std::ranges::copy_if(failure->options, std::back_inserter(further), [&](LayerOption option) {
      return option != LayerOption::Plain && std::ranges::count(timed.options, option) == 0;
    });
    choice.is_wrong |= further.empty();
    choice.fails_with.insert(further.begin(), further.end());
  }
  return choice;
}

double time_of(const Choice& choice) { return choice.timed->measurement.value_or(Measurement()).median_us; }

std::string standing_of(const Choice& choice, const Choice& best) {
  if (choice.is_wrong) return "FAILS other cases";
  std::string text =
      &choice == &best ? "fastest" : fmt::format("{:.2f} times as long", time_of(choice) / time_of(best));
  std::vector<std::string_view> options;
  options.reserve(choice.fails_with.size());
  for (const LayerOption option : choice.fails_with) options.push_back(name_of(option));
  return options.empty() ? text : fmt::format("{}; FAILS with {}", text, fmt::join(options, ", "));
}

}  // namespace

std::vector<KernelRow> kernel_rows(const StoredRun& run) {
  std::map<KernelKey, Results> kernels;
  for (const Result& result : run.results) {
    if ((result.op == "moe_layer" || result.op == "experts") &&
        (result.failed() || result.status() == Status::Pass))
      kernels[key_of(result)].push_back(&result);
  }
  std::vector<KernelRow> rows;
  for (const auto& [key, results] : kernels) {
    for (const auto& [implementation, own] : by_implementation(results))
      rows.push_back(kernel_row(implementation, own));
  }
  return rows;
}

Table kernel_table(const StoredRun& run) {
  const std::vector<KernelRow> rows = kernel_rows(run);
  std::set<LayerOption> options;
  std::set<std::string> devices;
  for (const KernelRow& row : rows) {
    devices.insert(row.example->device);
    for (const auto& [option, tally] : row.by_option) options.insert(option);
  }
  Table table{{"scheme", "kernel", "implementation", "all", "weakest", "% of roofline"}};
  for (const LayerOption option : options) table[0].emplace_back(name_of(option));
  for (const KernelRow& row : rows) {
    const Result& example = *row.example;
    table.push_back({example.scheme,
                     subject_of(example) + (devices.size() > 1 ? " on " + example.device : ""),
                     or_dash(row.implementation), tally_cell(row.all),
                     row.weakest ? std::string(name_of(*row.weakest)) : "-",
                     row.share_of_roofline ? percent_figure(*row.share_of_roofline) : "-"});
    for (const LayerOption option : options)
      table.back().push_back(row.by_option.contains(option) ? tally_cell(row.by_option.at(option)) : "-");
  }
  return table;
}

Table choice_table(const StoredRun& run) {
  Results failures;
  for (const Result& result : run.results) {
    if (result.failed()) failures.push_back(&result);
  }
  std::vector<std::vector<Choice>> cases;
  std::map<std::pair<std::string, std::string>, size_t> places;
  for (const Result& result : run.results) {
    if (result.status() != Status::Pass || !result.measurement) continue;
    const auto [place, is_new] = places.try_emplace({result.case_line, result.device}, cases.size());
    if (is_new) cases.emplace_back();
    cases[place->second].push_back(choice_of(result, failures));
  }
  Table table{{"kernel", "implementation", "µs", "choice", "case"}};
  for (std::vector<Choice>& choices : cases) {
    if (choices.size() < 2) continue;
    std::ranges::stable_sort(
        choices, {}, [](const Choice& choice) { return std::pair(choice.is_wrong, time_of(choice)); });
    for (const Choice& choice : choices) {
      const Result& result = *choice.timed;
      table.push_back({subject_of(result), or_dash(result.implementation),
                       fmt::format("{:.1f}", time_of(choice)), standing_of(choice, choices.front()),
                       &choice == &choices.front() ? result.case_line : ""});
    }
  }
  return table;
}

std::vector<std::string> loader_remarks(const StoredRun& run) {
  std::map<std::tuple<std::string, std::string, std::vector<std::string>>, std::vector<LoaderEffect>> loaders;
  for (const Result& result : run.results) {
    if (result.loader)
      loaders[{subject_of(result), result.scheme, result.declared}].push_back(*result.loader);
  }
  std::vector<std::string> lines;
  for (auto& [key, effects] : loaders) {
    const auto& [subject, scheme, declared] = key;
    std::ranges::sort(effects, {}, &LoaderEffect::error);
    const LoaderEffect& median = effects[effects.size() / 2];
    lines.push_back(fmt::format(
        "{} in {} is {:.1f}% off the checkpoint, where the scheme is {:.1f}% (median of {}): it has {}.",
        subject, scheme, 100 * median.error, 100 * median.error_without, counted(std::ssize(effects), "case"),
        fmt::join(declared, ", and ")));
  }
  return lines;
}

}  // namespace moecheck
