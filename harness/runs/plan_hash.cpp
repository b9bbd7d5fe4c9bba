#include "harness/runs/plan_hash.h"

#define XXH_INLINE_ALL
#include <fmt/format.h>
#include <xxhash.h>

#include "cases/files/atomic_file.h"
#include "harness/runs/run.h"
#include "harness/version.h"

namespace moecheck {
namespace {

class PlanHash {
 public:
  void add(std::span<const std::byte> bytes) {
    if (!bytes.empty()) state_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), state_);
  }
  void add(const std::string& text) {
    const std::string line = text + "\n";
    add(std::as_bytes(std::span(line)));
  }
  void add_if_file(const std::filesystem::path& path) {
    if (std::error_code unusable; is_regular_file(path, unusable)) add(map_file(path).bytes());
  }
  std::string text() const { return fmt::format("{:016x}", state_); }

 private:
  uint64_t state_ = 0;
};

void add_case(PlanHash& hash, const SelectedCase& selected) {
  hash.add(fmt::format("{}\n{}\n{}", selected.line ? to_string(*selected.line) : selected.loaded->line,
                       selected.group, selected.resizable));
  if (!selected.loaded) return;
  for (const TensorMap* tensors : {&selected.loaded->problem.inputs, &selected.loaded->recorded}) {
    for (const auto& [name, tensor] : *tensors) hash.add(tensor.bytes());
  }
}

}  // namespace

std::string plan_hash(const RunRequest& options, const SelectedCases& selected, std::string_view terms) {
  const BackendChoice& choice = options.backends;
  PlanHash hash;
  for (const std::vector<std::string>& list :
       {choice.backends, choice.tactics, options.log.required, options.selection.schemes}) {
    hash.add(join(list, "\n"));
  }
  hash.add(fmt::format("{}\n{}\n{}\n{}\n{}\n{}\n{}\n{}", version(), terms, selected.suite, selected.ladder,
                       options.selection.seed.value_or(0), options.selection.keys, options.profile,
                       choice.timeout.value_or(0)));
  hash.add_if_file(options.profile);
  if (selected.ranks > 0) hash.add(fmt::format("ranks={}", selected.ranks));
  for (const SelectedCase& each : selected.cases) add_case(hash, each);
  return hash.text();
}

std::string backend_file_hash(const std::string& spec) {
  const std::vector<std::string> command = locate_backend(spec).command;
  // A worker's command ends with the library, or with the Python source and its function.
  const std::filesystem::path file = *(command.end() - (command.front() == worker_program() ? 1 : 2));
  if (!file.is_absolute()) return "";
  PlanHash hash;
  hash.add_if_file(file);
  return hash.text();
}

}  // namespace moecheck
