// The command line. CLI11 is slow to compile, so it stays in this one file.
#include <CLI/CLI.hpp>

#include <cstdio>
#include <new>

#include "harness/cli/case_list.h"
#include "harness/cli/compare.h"
#include "harness/cli/completion.h"
#include "harness/cli/confirm.h"
#include "harness/cli/examples.h"
#include "harness/cli/excuse.h"
#include "harness/cli/fuzz.h"
#include "harness/cli/gate.h"
#include "harness/cli/idle_threads.h"
#include "harness/cli/list.h"
#include "harness/cli/merge.h"
#include "harness/cli/report.h"
#include "harness/cli/run_commands.h"
#include "harness/cli/selftest.h"
#include "harness/nightly/nightly.h"
#include "harness/ranks/agent.h"
#include "harness/ranks/tasks.h"
#include "harness/verify/verify.h"
#include "harness/version.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kMostSamples = 100000;

// What the arguments are parsed into, and the command that they chose.
struct Invocation {
  RunRequest run;
  Properties properties = Properties::Soak;
  bool without_identification = false;
  TimingOptions timing;
  FuzzLimits fuzz;
  GateOptions gate;
  CompareOptions compare;
  ExcuseOptions excuse;
  ReportOptions report;
  SelftestOptions selftest;
  NightlyOptions nightly;
  bool lists_cases = false;
  bool lists_suite = false;
  std::vector<std::string> paths;
  std::string topic;
  std::string name;
  std::function<ExitCode()> command;
};

// So that a case after such an option is not taken for another of its values.
template <typename T>
CLI::Option* add_repeatable(CLI::App& app, const std::string& name, std::vector<T>& values,
                            const std::string& help) {
  return app.add_option(name, values, help)->allow_extra_args(false);
}

template <typename T>
CLI::Option* add_optional(CLI::App& app, const std::string& name, std::optional<T>& value,
                          const std::string& help) {
  return app.add_option_function<T>(name, [&value](const T& given) { value = given; }, help);
}

void add_threads_option(CLI::App& app, BackendChoice& options) {
  add_optional(app, "--threads", options.threads, "CPU threads (default: all)")
      ->check(CLI::Range(1, kMostThreads));
}

void add_selection_options(CLI::App& app, Selection& selection) {
  app.add_option("CASE", selection.cases,
                 "A case line, a .safetensors file, a folder of them, or a checkpoint folder");
  app.add_option("--suite", selection.suite,
                 "smoke, nightly, bringup, dispatch, ranks, large, grid or FILE.json");
  add_repeatable(app, "--model", selection.models, "Model presets, or a config.json")->delimiter(',');
  add_repeatable(app, "--scheme", selection.schemes, "Schemes, such as bf16,fp8_block")->delimiter(',');
  add_repeatable(app, "--tokens", selection.tokens, "Batch sizes, such as 1,16,128")->delimiter(',');
  add_optional(app, "--tp", selection.tp, "Tensor-parallel size")->check(CLI::PositiveNumber);
  add_optional(app, "--ep", selection.ep, "Expert-parallel size")->check(CLI::PositiveNumber);
  add_optional(app, "--layer", selection.layer, "A checkpoint's layer (default: its first MoE layer)");
  add_optional(app, "--seed", selection.seed, "Draws other data for the same cases")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--set", selection.keys, "Keys for every case line, such as 'load=zipf route=logits'");
  app.add_option("--routing", selection.routing, "A .safetensors file whose topk_ids route every case line");
}

void add_backend_options(CLI::App& app, RunRequest& options) {
  BackendChoice& backends = options.backends;
  add_repeatable(app, "--backend", backends.backends,
                 "NAME, lib.so or python:FILE_OR_MODULE:FUNCTION (default: all that can run)");
  add_repeatable(app, "--tactic", backends.tactics, "Tactics, or 'all'")->delimiter(',');
  app.add_option("--device", backends.device, "Device index")->check(CLI::NonNegativeNumber);
  app.add_option("--profile", options.profile, "Pins a profile: NAME or FILE.json");
  add_optional(app, "--timeout", backends.timeout, "Seconds that one call may take")
      ->check(CLI::PositiveNumber);
  add_optional(app, "--compile-timeout", backends.compile_timeout,
               "Seconds that a backend may compile for one call (default: 3600)")
      ->check(CLI::PositiveNumber);
  add_threads_option(app, backends);
  app.add_flag("--echo", backends.echo, "Shows what backends print");
}

void add_log_options(CLI::App& app, LogOptions& options) {
  app.add_option_function<std::string>(
      "--out", [&options](const std::string& folder) { options.out = folder; },
      "Folder for results.json, junit.xml, report.html and failures");
  app.add_flag("--resume", options.resume, "Goes on with the run in --out, if there is one");
  app.add_option_function<std::string>(
      "--shard", [&options](const std::string& text) { options.shard = parse_shard(text); },
      "I/N: runs part I of N, counted from 0, for 'merge'");
  app.add_option("--label", options.label, "Names the run, as by a commit");
  add_repeatable(app, "--require", options.required,
                 "Fails if a case of these schemes is unsupported, or none ran")
      ->delimiter(',');
  app.add_flag("--keep-data", options.keep_data, "Copies a failing checkpoint layer or recording into --out");
  app.add_flag("-v,--verbose", options.verbose, "Prints every result");
}

void add_failure_options(CLI::App& app, RunRequest& options) {
  app.add_flag("-x,--exitfirst", options.stops_at_failure, "Stops at the first failure");
  app.add_option("--shrink", options.shrink_seconds,
                 "Seconds spent shrinking a failure (default: 30; 0: none)")
      ->check(CLI::NonNegativeNumber);
}

void add_ranks_option(CLI::App& app, Selection& selection) {
  add_optional(app, "--ranks", selection.ranks, "Runs collective backends on so many ranks")
      ->check(CLI::Range(int64_t{1}, kMostCollectiveRanks));
}

void add_run_options(CLI::App& app, Invocation& in) {
  RunRequest& options = in.run;
  app.add_flag("--list", in.lists_cases, "Prints the chosen cases, and runs nothing");
  app.add_flag("--list-suite", in.lists_suite, "The same, as a suite for --suite");
  add_selection_options(app, options.selection);
  add_ranks_option(app, options.selection);
  add_backend_options(app, options);
  add_failure_options(app, options);
  add_log_options(app, options.log);
}

CLI::App& add_command(CLI::App& app, Invocation& invocation, const std::string& name, const std::string& help,
                      const std::function<ExitCode()>& command) {
  return *app.add_subcommand(name, help)->footer(examples_of(name))->callback([&invocation, command] {
    invocation.command = command;
  });
}

void add_check(CLI::App& app, Invocation& in) {
  CLI::App& check = add_command(app, in, "check", "Judge backends", [&in] {
    if (in.lists_cases || in.lists_suite) return list_cases(in.run.selection, Purpose::Check, in.lists_suite);
    in.run.identifies = !in.without_identification && in.properties != Properties::None;
    // A sanitizer then also sees a pointer that a kernel kept from an earlier call.
    in.run.backends.reuses_buffers = in.properties != Properties::None;
    return run_check(in.run, in.properties);
  });
  add_run_options(check, in);
  add_optional(check, "-j,--jobs", in.run.jobs,
               "Cases that are made and judged at once (default: one for each thread)")
      ->check(CLI::Range(1, kMostThreads));
  check.add_flag_callback(
      "--no-properties", [&in] { in.properties = Properties::None; },
      "Judges each case's first call alone, for a sanitizer or a simulator");
  check
      .add_flag("--no-identify", in.without_identification,
                "Judges by what is declared, and sends no probes to find out more")
      ->envname("MOECHECK_NO_IDENTIFY");
}

void add_certify(CLI::App& app, Invocation& in) {
  CLI::App& certify =
      add_command(app, in, "certify", "Check every row of a library's tuning tables for this device",
                  [&in] { return run_certify(in.run, in.paths); });
  add_repeatable(certify, "--table", in.paths, "A table's name, or a glob pattern (default: all)");
  add_backend_options(certify, in.run);
  add_failure_options(certify, in.run);
  add_log_options(certify, in.run.log);
  for (const char* name : {"--tactic", "--require", "--keep-data"})
    certify.remove_option(certify.get_option(name));
  certify.get_option("--shard")->description("I/N: takes every Nth table, from the Ith");
}

void add_identify(CLI::App& app, Invocation& in) {
  CLI::App& identify = add_command(app, in, "identify", "Find the profile that reproduces a backend's bits",
                                   [&in] { return run_identify(in.run); });
  add_selection_options(identify, in.run.selection);
  add_backend_options(identify, in.run);
  for (const char* name : {"--suite", "--layer", "--profile", "--routing"})
    identify.remove_option(identify.get_option(name));
  identify.get_option("CASE")->description("A case line, for its shape");
  identify.add_option_function<std::string>(
      "--out", [&in](const std::string& folder) { in.run.log.out = folder; }, "Folder for the profiles");
}

void add_verify(CLI::App& app, Invocation& in) {
  CLI::App& verify =
      add_command(app, in, "verify", "Check the reference against the outputs stored in files", [&in] {
        if (in.run.backends.threads) set_thread_count(*in.run.backends.threads);
        return run_verify({in.paths.begin(), in.paths.end()});
      });
  verify.add_option("PATH", in.paths, "Files, folders and checkpoints")->required();
  add_threads_option(verify, in.run.backends);
}

void add_fuzz(CLI::App& app, Invocation& in) {
  CLI::App& fuzz = add_command(app, in, "fuzz", "Judge backends on random cases, and shrink what fails",
                               [&in] { return run_fuzz(in.run, in.fuzz); });
  Selection& selection = in.run.selection;
  add_optional(fuzz, "--seconds", in.fuzz.seconds,
               "Stops after so long (default: 60, unless --cases is given)")
      ->check(CLI::PositiveNumber);
  add_optional(fuzz, "--cases", in.fuzz.cases, "Stops after so many cases on each backend")
      ->check(CLI::PositiveNumber);
  add_optional(fuzz, "--seed", selection.seed, "The same seed draws the same cases (default: 0)")
      ->check(CLI::NonNegativeNumber);
  add_repeatable(fuzz, "--scheme", selection.schemes, "Draws only these schemes")->delimiter(',');
  fuzz.add_option("--set", selection.keys, "Keys for every case line, such as 'tokens=1 route=logits'");
  add_ranks_option(fuzz, selection);
  add_backend_options(fuzz, in.run);
  add_failure_options(fuzz, in.run);
  add_log_options(fuzz, in.run.log);
}

void add_hardware_option(CLI::App& app, std::string& file) {
  app.add_option("--hardware", file, "Devices' ceilings: a table, or an earlier bench run")
      ->type_name("FILE");
}

void add_bench(CLI::App& app, Invocation& in) {
  CLI::App& bench =
      add_command(app, in, "bench", "Check, then time, and place each point on the roofline", [&in] {
        if (in.lists_cases || in.lists_suite)
          return list_cases(in.run.selection, Purpose::Time, in.lists_suite);
        return run_bench(in.run, in.timing);
      });
  add_run_options(bench, in);
  add_hardware_option(bench, in.run.hardware);
  SamplingOptions& sampling = in.timing.sampling;
  bench
      .add_option_function<int>(
          "--samples", [&sampling](int count) { sampling.min_samples = sampling.max_samples = count; },
          "Samples of each point (default: those that fit in a second, from 5 to 100)")
      ->check(CLI::Range(1, kMostSamples));
  bench.add_flag("!--warm-cache", in.timing.cold_cache, "Does not flush the cache between samples");
  bench.add_flag("!--no-graph", in.timing.graph, "Times launches, not a graph's replay");
}

void add_merge(CLI::App& app, Invocation& in) {
  CLI::App& merge = add_command(app, in, "merge", "Join the shards of a run",
                                [&in] { return run_merge(in.paths, in.run.log.out); });
  merge.add_option("RUN", in.paths, "Each shard's folder, or its results.json")->required();
  merge.add_option_function<std::string>(
      "--out", [&in](const std::string& folder) { in.run.log.out = folder; }, "Folder for the whole run");
}

void add_noise_option(CLI::App& app, RuleOptions& options) {
  app.add_option("--noise", options.noise, "A median's standard deviation between processes (default: 0.7)")
      ->type_name("PERCENT");
}

void add_rule_options(CLI::App& app, RuleOptions& options) {
  app.add_option("--threshold", options.threshold, "The slowdown that is let through (default: 3)")
      ->type_name("PERCENT");
  add_noise_option(app, options);
  app.add_option("--known", options.known, "Failures to excuse, each with its reason")->type_name("FILE");
}

void add_commit_url_option(CLI::App& app, std::string& url) {
  app.add_option("--commit-url", url,
                 "Links the page's commits: the address that comes before a commit's name")
      ->type_name("URL")
      ->envname("MOECHECK_COMMIT_URL");
}

void add_gate(CLI::App& app, Invocation& in) {
  GateOptions& options = in.gate;
  CLI::App& gate = add_command(app, in, "gate", "Fail on a regression in correctness, coverage or speed",
                               [&options] { return run_gate(options); });
  gate.add_option("BASELINE", options.baseline, "A results.json, or its folder")->required();
  gate.add_option("RUN", options.run, "The same, of the run to judge")->required();
  add_rule_options(gate, options.rules);
  gate.add_option("--markdown", options.markdown, "Writes a summary for a pull request")->type_name("FILE");
  gate.add_flag("--accept", options.accept, "Makes the run the baseline, and keeps the old one");
  gate.add_flag("--accept-losses", options.accept_losses,
                "With --accept: also if cases are no longer checked");
  gate.add_flag("-v,--verbose", options.verbose, "Prints every finding");
}

void add_compare(CLI::App& app, Invocation& in) {
  CompareOptions& options = in.compare;
  CLI::App& compare = add_command(app, in, "compare", "Compare two runs, commits, backends or tactics",
                                  [&options] { return run_compare(options); });
  compare
      .add_option("A", options.a, "A run or a folder of runs; with --in: BACKEND[/TACTIC][@LABEL] or LABEL")
      ->required();
  compare.add_option("B", options.b, "The same, or 'best' for the fastest other backend at each point")
      ->required();
  add_repeatable(compare, "--in", options.runs,
                 "The runs, or folders of runs, in which A and B are looked up")
      ->type_name("RUN");
  compare.add_option("RUN", options.more_runs, "More of those, as a shell's wildcard gives them");
  compare
      .add_option("--case", options.case_words,
                  "Takes only cases with all these words, such as 'fp8_block tokens=1*'")
      ->type_name("'WORDS'");
  add_noise_option(compare, options.rules);
  compare.add_option("--markdown", options.markdown, "Writes the comparison for a pull request")
      ->type_name("FILE");
  compare.add_option("--out", options.out, "Folder for a report.html that opens with the comparison");
  add_commit_url_option(compare, options.commit_url);
  compare.add_flag("-v,--verbose", options.verbose, "Prints every point");
}

void add_excuse(CLI::App& app, Invocation& in) {
  ExcuseOptions& options = in.excuse;
  CLI::App& excuse = add_command(app, in, "excuse", "Add a group of failures to a file of known failures",
                                 [&options] { return run_excuse(options); });
  excuse.add_option("RUN", options.run, "A results.json, or its folder")->required();
  add_optional(excuse, "--group", options.group, "The group's number (default: the only one)")
      ->check(CLI::PositiveNumber);
  excuse.add_option("--reason", options.reason, "Why it is kept for now")->required();
  excuse.add_option("--known", options.known, "The file that 'gate --known' reads")
      ->type_name("FILE")
      ->required();
}

void add_report(CLI::App& app, Invocation& in) {
  ReportOptions& options = in.report;
  CLI::App& report = add_command(app, in, "report", "Make one dashboard of many runs, or calculate floors",
                                 [&options] { return run_report(options); });
  report.add_option("RUN", options.runs, "A results.json, or a folder with runs below it");
  report.add_option("--out", options.out, "Folder for the page and the exports (default: moecheck-report)");
  report.add_flag("--matrix", options.matrix,
                  "Prints the matrix of kernels by scheme and feature; writes only with --out");
  add_repeatable(report, "--baseline", options.baselines,
                 "A run to gate later ones by (default: those that 'gate --accept' made)")
      ->type_name("RUN");
  add_rule_options(report, options.rules);
  add_commit_url_option(report, options.commit_url);
  add_hardware_option(report, options.hardware);
  add_repeatable(report, "--arch", options.archs, "Calculates the floors of these architectures or devices")
      ->delimiter(',');
  add_selection_options(report, options.selection);
  for (const char* name : {"CASE", "--suite", "--layer", "--seed", "--routing"})
    report.remove_option(report.get_option(name));
}

void add_selftest(CLI::App& app, Invocation& in) {
  SelftestOptions& options = in.selftest;
  CLI::App& selftest = add_command(app, in, "selftest", "Measure which known faults the suites catch",
                                   [&options] { return run_selftest(options); });
  add_repeatable(
      selftest, "--suite", options.suites,
      "Suites or FILE.json (default: smoke,dispatch,ranks,bringup,nightly,large; with --mutations, smoke)")
      ->delimiter(',');
  add_repeatable(selftest, "--fault", options.faults,
                 "Faults, stages, or 'all' (default: all but the invented ones)")
      ->delimiter(',');
  add_repeatable(selftest, "--scheme", options.schemes, "Takes only the cases of these schemes")
      ->delimiter(',');
  add_optional(selftest, "--seed", options.seed, "Draws other data for the same cases")
      ->check(CLI::NonNegativeNumber);
  add_optional(selftest, "--at-least", options.at_least, "Passes with so many faults caught (default: all)")
      ->check(CLI::PositiveNumber);
  selftest.add_flag("--mutations", options.mutations,
                    "Also tries small changes to each step, in each scheme");
  selftest.add_option("--out", options.out, "Folder for selftest.json");
  selftest.add_flag("-v,--verbose", options.verbose, "Prints the case that caught each fault");
}

void add_nightly(CLI::App& app, Invocation& in) {
  NightlyOptions& options = in.nightly;
  CLI::App& nightly = add_command(app, in, "nightly",
                                  "Check, fuzz and time on all GPUs, gate each run, and update a dashboard",
                                  [&options] { return run_nightly(options); });
  nightly.add_option("HISTORY", options.history, "The folder that keeps the nights and the baselines")
      ->required();
  add_repeatable(nightly, "--backend", options.backends, "What to test; repeat it for more");
  for (const auto& [name, help] :
       {std::pair<std::string, std::string>("check", "For check (default: --suite nightly), or 'off'"),
        {"fuzz", "For fuzz (default: --seconds 600), or 'off'"},
        {"bench", "For bench (default: --suite grid), or 'off'"},
        {"gate", "For gate, such as '--known known.json --threshold 5'"},
        {"sbatch", "For sbatch, such as '--partition h100 --time 120'"}}) {
    nightly
        .add_option_function<std::string>(
            "--" + name, [&options, key = name](const std::string& text) { options.arguments[key] = text; },
            help)
        ->type_name("'ARGS'");
  }
  add_optional(nightly, "--label", options.label,
               "Names the night (default: the commit of the current folder)");
  add_optional(nightly, "--gpus", options.gpus, "Devices of this machine to use (default: all)");
  add_optional(nightly, "--slurm", options.slurm, "Runs an array of so many Slurm tasks instead");
  add_optional(nightly, "--gres", options.gres, "For each task of the array (default: gpu:1), or 'none'");
  nightly.add_flag("--accept", options.accept, "Makes the night the baseline, as the first one must");
  nightly.add_flag("--resume", options.resume, "Finishes the latest night, and gates it again");
  nightly.add_option("--step", options.step)->group("");
  // So that a script can add to the options that it was given.
  for (CLI::Option* option : nightly.get_options()) {
    if (option->nonpositional() && option->get_items_expected_max() == 1) option->take_last();
  }
}

void add_completion(CLI::App& app, Invocation& in) {
  add_command(app, in, "completion", "Print the script that completes these commands in a shell",
              [&in] { return print_completion_script(in.name); })
      .add_option("SHELL", in.name, "bash, zsh or fish")
      ->required();
}

void add_list(CLI::App& app, Invocation& in) {
  CLI::App& list =
      add_command(app, in, "list", "Show backends, devices, schemes, profiles, models and suites",
                  [&in] { return run_list(in.topic, in.name); });
  list.add_option("TOPIC", in.topic, join(list_topics(), ", "));
  list.add_option("NAME", in.name, "After 'suites': prints that suite as JSON. After 'tactics': a backend");
}

// CLI11 would only say that a subcommand is required.
void check_command_name(const CLI::App& app, const std::vector<std::string>& words) {
  if (words[1].starts_with('-')) return;
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  if (std::ranges::count(names, words[1]) == 0) refuse_unknown("command", words[1], names);
}

std::vector<std::string> option_names(const CLI::App& command) {
  std::vector<std::string> names;
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group().empty()) continue;
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  return names;
}

ExitCode complete(const CLI::App& app, const std::vector<std::string>& words) {
  std::map<std::string, std::vector<std::string>> options;
  for (const CLI::App* command : app.get_subcommands({}))
    options[command->get_name()] = option_names(*command);
  return print_completions(options, words);
}

// CLI11 suggests nothing for an option that it does not know.
void check_option_names(const CLI::App& command) {
  const std::vector<std::string> names = option_names(command);
  for (const std::string& word : command.remaining()) {
    if (word.starts_with("--") && word != "--")
      refuse_unknown("option", word.substr(0, word.find('=')), names);
  }
}

ExitCode run(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "confirm") run_confirm({argv + 1, argv + argc + 1});
  if (argc > 1 && argv[1] == kAgentArgument) return run_agent({argv + 2, argv + argc});
  if (argc > 1 &&
      std::ranges::count(std::array<std::string_view, 3>{"check", "fuzz", "selftest"}, argv[1]) > 0)
    let_idle_threads_sleep(argv);
  CLI::App app(
      "Tells whether a fused Mixture-of-Experts kernel is right, and how close it runs to its hardware's "
      "limit.",
      "moecheck");
  app.set_version_flag("--version", "moecheck " + std::string(version()));
  app.require_subcommand(1)->footer(examples_of("moecheck"));
  Invocation invocation;
  for (const auto add :
       {add_check, add_certify, add_fuzz, add_identify, add_verify, add_bench, add_merge, add_gate,
        add_compare, add_excuse, add_report, add_nightly, add_selftest, add_list, add_completion})
    add(app, invocation);
  app.add_subcommand("confirm", "Compare the models of NVIDIA's functions and matrix units with this GPU");

  if (argc < 2) {
    std::fputs(app.help().c_str(), stderr);
    return ExitCode::BadInput;
  }
  if (argv[1] == kCompleteArgument) return complete(app, {argv + 2, argv + argc});
  std::vector<std::string> words(argv, argv + argc);
  words.at(0) = "moecheck";
  check_command_name(app, words);
  invocation.run.log.words = words;
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) {
      for (const CLI::App* command : app.get_subcommands()) check_option_names(*command);
    }
    return app.exit(error) == 0 ? ExitCode::Passed : ExitCode::BadInput;
  }
  const RunRequest& run = invocation.run;
  return run_among_tasks(run.selection.ranks, backend_options(run.backends).timeouts.setup,
                         invocation.command);
}

int report_error(std::string_view kind, const char* message) {
  std::fflush(stdout);
  const std::string line = "moecheck: " + std::string(kind) + plain_text(message) + "\n";
  std::fputs(line.c_str(), stderr);
  return static_cast<int>(ExitCode::BadInput);
}

}  // namespace
}  // namespace moecheck

int main(int argc, char** argv) {
  try {
    return static_cast<int>(moecheck::run(argc, argv));
  } catch (const moecheck::InputError& error) {
    return moecheck::report_error("", error.what());
  } catch (const std::bad_alloc&) {
    return moecheck::report_error("", "out of memory: try fewer tokens, or one rank with --tp or --ep");
  } catch (const std::exception& error) {
    return moecheck::report_error("internal error: ", error.what());
  }
}
