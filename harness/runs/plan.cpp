#include "harness/runs/plan.h"

#define XXH_INLINE_ALL
#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <set>

#include "cases/files/atomic_file.h"
#include "harness/check/session.h"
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

const BackendRecord* started_backend(const Run& run, const std::string& name) {
  const auto found = std::ranges::find(run.backends, name, &BackendRecord::name);
  return found != run.backends.end() && found->problem.empty() ? &*found : nullptr;
}

// A file that both workers loaded, with other contents. Hosts may keep one file in different folders, so it
// is known by its name, and one worker may have loaded more files of that name than the other.
std::optional<std::string> differing_file(const BackendRecord& ours, const BackendRecord& theirs) {
  std::map<std::string, std::array<std::set<std::string>, 2>> by_name;
  for (const auto& [path, hash] : ours.loaded) {
    if (theirs.loaded.contains(path) && theirs.loaded.at(path) != hash) return path;
    by_name[std::filesystem::path(path).filename()][0].insert(hash);
  }
  for (const auto& [path, hash] : theirs.loaded)
    by_name[std::filesystem::path(path).filename()][1].insert(hash);
  for (const auto& [name, hashes] : by_name) {
    if (!std::ranges::includes(hashes[0], hashes[1]) && !std::ranges::includes(hashes[1], hashes[0]))
      return name;
  }
  return std::nullopt;
}

}  // namespace

std::string plan_hash(const SessionOptions& options, const SelectedCases& selected, std::string_view terms) {
  const SubjectOptions& subjects = options.subjects;
  PlanHash hash;
  for (const std::vector<std::string>& list :
       {subjects.backends, subjects.tactics, options.log.required, options.selection.schemes}) {
    hash.add(join(list, "\n"));
  }
  hash.add(fmt::format("{}\n{}\n{}\n{}\n{}\n{}\n{}\n{}", version(), terms, selected.suite, selected.ladder,
                       options.selection.seed.value_or(0), options.selection.keys, options.profile,
                       subjects.timeout.value_or(0)));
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

std::optional<std::string> other_request(const Run& run, const Run& other) {
  if (other.version != run.version)
    return fmt::format("moecheck {} made it, not {}", other.version, run.version);
  if (other.label != run.label) return fmt::format("its label is '{}', not '{}'", other.label, run.label);
  if (other.kind != run.kind || other.plan != run.plan)
    return "it was asked for other cases, backends or options, by: " + other.command;
  if (other.shards == run.shards) return std::nullopt;
  return other.shards == 0 ? "it is a whole run"
                           : fmt::format("it is shard {}/{}", other.shard, other.shards);
}

std::optional<std::string> other_backends(const Run& run, const Run& other) {
  for (const Run* lister : {&run, &other}) {
    for (const BackendRecord& listed : lister->backends) {
      const BackendRecord* ours = started_backend(run, listed.name);
      const BackendRecord* theirs = started_backend(other, listed.name);
      if (ours == nullptr && theirs == nullptr) continue;
      if (theirs == nullptr) return fmt::format("it did not run {}", listed.name);
      if (ours == nullptr) return fmt::format("it also ran {}", listed.name);
      if (ours->version != theirs->version)
        return fmt::format("it ran version '{}' of {}, not '{}'", theirs->version, listed.name,
                           ours->version);
      if (ours->file_hash != theirs->file_hash) return fmt::format("it ran another build of {}", listed.name);
      if (const std::optional<std::string> file = differing_file(*ours, *theirs))
        return fmt::format("it ran another build of {}: {} differs", listed.name, *file);
    }
  }
  return std::nullopt;
}

void add_host(Run& run, const std::string& hosts) {
  std::vector<std::string> all = split_list(run.host);
  for (const std::string& host : split_list(hosts)) {
    if (std::ranges::count(all, host) == 0) all.push_back(host);
  }
  run.host = join(all, ", ");
}

}  // namespace moecheck
