// Our side of reference/benchmarks/compare_with_torch.py: one timed thing in a process, so that the peak
// memory is that thing's. It prints one line of JSON.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <fstream>
#include <limits>
#include <string>
#include <vector>

#include "cases/files/json.h"
#include "cases/files/safetensors.h"
#include "cases/generate/case_line.h"
#include "harness/verdicts/bound/bounded.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/gemm/instruction_set.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

constexpr const char* kUsage = R"(usage: layer_benchmark THREADS COMMAND
  write CASE FILE                        generates a case and stores its tensors
  time FILE TOKENS PROFILE RUNS OUTPUT   times the first TOKENS of it, with the weights in memory
  whole CASE PROFILE                     times a case once, with the generation of its weights
  bound FILE TOKENS ARCH RUNS            times the bounded verdict on the exact output, with nothing declared
PROFILE is a profile as JSON text, or "exact".)";

double peak_memory_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    double kibibytes = 0;
    if (word == "VmHWM:" && status >> kibibytes) return kibibytes * 1024;
  }
  refuse("/proc/self/status does not give the peak memory");
}

Params best_of(int runs, const std::function<void()>& body) {
  double wall = std::numeric_limits<double>::infinity();
  double cpu = wall;
  for (int run = 0; run < runs; ++run) {
    const auto wall_start = std::chrono::steady_clock::now();
    const std::clock_t cpu_start = std::clock();
    body();
    cpu = std::min(cpu, static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
    wall =
        std::min(wall, std::chrono::duration<double>(std::chrono::steady_clock::now() - wall_start).count());
  }
  return {{"wall", wall},
          {"cpu", cpu},
          {"peak_bytes", peak_memory_bytes()},
          {"instructions", kInstructionSetNames.name(instruction_set())}};
}

void print_figures(const Params& figures) { fmt::print("{}\n", to_json_text(figures, false)); }

void print_best_of(int runs, const std::function<void()>& body) { print_figures(best_of(runs, body)); }

Profile read_profile(const std::string& text) {
  return text == "exact" ? Profile() : profile_from_params(params_from_json_text(text, "PROFILE"));
}

void write_case(const std::string& line, const std::string& path) {
  const Problem problem = generate(parse_case_line(line)).problem;
  TensorMap tensors;
  print_best_of(1, [&] { tensors = all_tensors(problem); });
  write_safetensors(path, tensors, {{"params", to_json_text(to_params(problem), false)}});
}

Problem read_stored_case(const std::string& path, int64_t tokens) {
  const TensorFile file = read_safetensors(path);
  Problem problem = read_problem(params_from_json_text(file.metadata.at("params"), path), file.tensors);
  for (auto& [name, input] : problem.inputs) input = input.slice(0, tokens);
  return problem;
}

void time_stored_case(const std::string& path, int64_t tokens, const Profile& profile, int runs,
                      const std::string& output) {
  const Problem problem = read_stored_case(path, tokens);
  TensorMap results;
  print_best_of(runs, [&] {
    results.clear();
    results = run_layer(problem, profile);
  });
  write_safetensors(output, results, {});
}

void time_bound(const std::string& path, int64_t tokens, const std::string& arch, int runs) {
  const Case test_case{.problem = read_stored_case(path, tokens)};
  const TensorMap outputs = run_layer(test_case.problem, Profile());
  const Profile profile = open_profile();
  std::optional<Judgement> judgement;
  Params figures = best_of(runs, [&] {
    judgement = judge_bounded({.test_case = test_case, .outputs = outputs, .profile = profile, .arch = arch});
  });
  if (judgement.value().status() != Status::Pass) refuse("the bound does not pass the exact output");
  figures.set("bound_width", judgement.value().outcome.evidence().bound_width.value());
  figures.set("bound_used", judgement.value().bound_used);
  print_figures(figures);
}

void run(const std::vector<std::string>& words) {
  const auto is = [&](const char* command, size_t count) {
    return words.size() == count + 2 && words[1] == command;
  };
  if (!is("write", 2) && !is("time", 5) && !is("whole", 2) && !is("bound", 4)) refuse("{}", kUsage);
  set_thread_count(std::max(std::stoi(words[0]), 1));
  if (words[1] == "write") {
    write_case(words[2], words[3]);
  } else if (words[1] == "time") {
    time_stored_case(words[2], std::stoll(words[3]), read_profile(words[4]), std::max(std::stoi(words[5]), 1),
                     words[6]);
  } else if (words[1] == "bound") {
    time_bound(words[2], std::stoll(words[3]), words[4], std::max(std::stoi(words[5]), 1));
  } else {
    print_best_of(1, [&] { run_layer(generate(parse_case_line(words[2])).problem, read_profile(words[3])); });
  }
}

}  // namespace
}  // namespace moecheck

int main(int count, char** words) try {
  moecheck::run({words + 1, words + count});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
