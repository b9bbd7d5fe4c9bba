#include "harness/runs/backends_under_test.h"

#include <algorithm>

#include "cases/generate/outline.h"
#include "harness/backend/available_memory.h"
#include "harness/ranks/group.h"
#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

// It is wrong on purpose, so it runs only when asked for.
constexpr std::string_view kFaultyBackend = "faulty";

bool wants_all_tactics(const BackendChoice& options, bool by_default) {
  const auto is_all = [](const std::string& name) { return same_name(name, "all"); };
  return options.tactics.empty() ? by_default : std::ranges::any_of(options.tactics, is_all);
}

CaseTactics choose_case_tactics(const BackendChoice& options, bool all_by_default,
                                const BackendDescription& backend) {
  if (!backend.tactics_by_case) return CaseTactics::None;
  if (wants_all_tactics(options, all_by_default)) return CaseTactics::All;
  return options.tactics.empty() ? CaseTactics::First : CaseTactics::None;
}

std::vector<std::string> choose_tactics(const BackendChoice& options, bool all_by_default,
                                        const BackendDescription& backend) {
  if (wants_all_tactics(options, all_by_default)) return backend.tactics;
  if (options.tactics.empty()) return {backend.tactics.front()};
  std::vector<std::string> chosen;
  for (const std::string& name : options.tactics) {
    const auto found = std::ranges::find_if(
        backend.tactics, [&](const std::string& tactic) { return same_name(tactic, name); });
    if (found == backend.tactics.end() && !backend.tactics_by_case)
      refuse_unknown("tactic of " + backend.name, name, backend.tactics);
    const std::string& tactic = found != backend.tactics.end() ? *found : name;
    if (std::ranges::count(chosen, tactic) == 0) chosen.push_back(tactic);
  }
  return chosen;
}

void enter(StoredRun& run, const BackendDescription& backend) {
  if (std::ranges::count(run.backends, backend.name, &BackendRecord::name) > 0) {
    refuse("two backends are named '{}', so their results could not be told apart; run them one at a time",
           backend.name);
  }
  const DeviceDescription& device = backend.device;
  const bool ready = backend.availability == Availability::Ready;
  run.backends.push_back({backend.name, backend.version, device.name,
                          ready || !backend.problem.empty() ? backend.problem : "it gave no reason"});
  if (ready) enter_device(run, backend);
}

// For a backend of ours that needs a compiler which this build did not have.
std::optional<BackendRecord> left_out_of_build(const std::string& spec) {
  for (const auto& [name, compiler] : {std::pair("cuda", "CUDA"), std::pair("hip", "HIP")}) {
    if (!same_name(spec, name) || std::ranges::count(built_in_backends(), name) > 0) continue;
    return BackendRecord{
        .name = name,
        .problem = fmt::format("not built: this moecheck was made without a {} compiler", compiler)};
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> BackendUnderTest::tactics_for(const SelectedCase& selected) const {
  if (of_case == CaseTactics::None) return tactics;
  Case outline = selected.loaded.value_or(Case());
  if (const std::optional<CaseLine>& line = selected.line) {
    if (!fits_in_memory(static_cast<int64_t>(estimate_cost(*line).token_bytes))) return tactics;
    outline = line->op == Op::MoeLayer ? Case{.problem = outline_layer(*line)} : generate(*line);
  }
  OfferedTactics offered = backend->tactics_for(outline);
  if (!offered.ok()) return tactics;
  if (of_case == CaseTactics::First) offered.names.resize(1);
  return std::move(offered.names);
}

void enter_device(StoredRun& run, const BackendDescription& backend) {
  const DeviceDescription& device = backend.device;
  std::ranges::find(run.backends, backend.name, &BackendRecord::name)->device = device.name;
  if (std::ranges::count(run.devices, device.name, &Device::name) > 0) return;
  run.devices.push_back({.name = device.name,
                         .arch = device.arch,
                         .driver = device.driver,
                         .pci_id = device.pci_id,
                         .compute_units = device.compute_units,
                         .memory_bytes = device.memory_bytes,
                         .accelerator = !device.host});
}

BackendOptions backend_options(const BackendChoice& options) {
  BackendOptions result{.device_index = options.device,
                        .echo_output = options.echo,
                        .reuses_buffers = options.reuses_buffers,
                        .ranks = options.ranks};
  if (options.timeout) result.timeouts = Timeouts::for_call(*options.timeout);
  if (options.compile_timeout) result.timeouts.compile = *options.compile_timeout;
  if (options.threads) result.environment.push_back(fmt::format("OMP_NUM_THREADS={}", *options.threads));
  return result;
}

void check_backend_names(const BackendChoice& options) {
  for (const std::string& spec : options.backends) {
    if (!left_out_of_build(spec)) locate_backend(spec);
  }
}

std::vector<BackendUnderTest> start_backends(const BackendChoice& options, bool all_tactics_by_default,
                                             const std::shared_ptr<WeightCache>& weights, RunLog& log) {
  std::vector<std::string> specs = options.backends;
  if (specs.empty()) {
    specs = built_in_backends();
    std::erase(specs, kFaultyBackend);
  }
  std::vector<BackendUnderTest> backends;
  for (const std::string& spec : specs) {
    if (const std::optional<BackendRecord> absent = left_out_of_build(spec)) {
      log.run().backends.push_back(*absent);
      log.miss_backend(absent->name);
      continue;
    }
    std::unique_ptr<Backend> backend = start_backend(locate_backend(spec), weights, backend_options(options));
    const BackendDescription description = backend->description();
    enter(log.run(), description);
    if (description.availability == Availability::Ready) {
      backends.push_back({std::move(backend), choose_tactics(options, all_tactics_by_default, description),
                          choose_case_tactics(options, all_tactics_by_default, description)});
    } else if (!options.backends.empty() || description.availability == Availability::Broken) {
      log.miss_backend(description.name);
    }
  }
  return backends;
}

bool take_backend(BackendChoice& options, std::string_view name) {
  return std::erase_if(options.backends, [&](const std::string& spec) { return same_name(spec, name); }) > 0;
}

}  // namespace moecheck
