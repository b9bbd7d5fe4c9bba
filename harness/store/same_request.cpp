#include "harness/store/same_request.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "reference/core/names.h"

namespace moecheck {
namespace {

const BackendRecord* started_backend(const StoredRun& run, const std::string& name) {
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

std::optional<std::string> other_request(const StoredRun& run, const StoredRun& other) {
  if (other.version != run.version)
    return fmt::format("moecheck {} made it, not {}", other.version, run.version);
  if (other.label != run.label) return fmt::format("its label is '{}', not '{}'", other.label, run.label);
  if (other.kind != run.kind || other.plan != run.plan)
    return "it was asked for other cases, backends or options, by: " + other.command;
  if (other.shards == run.shards) return std::nullopt;
  return other.shards == 0 ? "it is a whole run"
                           : fmt::format("it is shard {}/{}", other.shard, other.shards);
}

std::optional<std::string> other_backends(const StoredRun& run, const StoredRun& other) {
  for (const StoredRun* lister : {&run, &other}) {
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

void add_host(StoredRun& run, const std::string& hosts) {
  std::vector<std::string> all = split_list(run.host);
  for (const std::string& host : split_list(hosts)) {
    if (std::ranges::count(all, host) == 0) all.push_back(host);
  }
  run.host = join(all, ", ");
}

}  // namespace moecheck
