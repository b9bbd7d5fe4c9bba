#include "harness/runs/find_runs.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "harness/runs/join_shards.h"
#include "harness/store/run_file.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

struct FoundRun {
  fs::path file;
  StoredRun run;
  bool accepted = false;
};

// Suites, profiles and exports lie beside runs, and have no such key.
bool starts_like_results(const fs::path& file) {
  std::string head(4096, '\0');
  std::ifstream(file).read(head.data(), std::ssize(head));
  return head.find("\"run\":") != std::string::npos || head.find("\"results\":") != std::string::npos;
}

// Deeper down, only results.json counts: a baseline under another name is a copy of some run.
std::vector<fs::path> results_files(const fs::path& name) {
  if (std::error_code unusable; !fs::is_directory(name, unusable)) return {name};
  std::vector<fs::path> files;
  try {
    for (auto entry = fs::recursive_directory_iterator(name); entry != fs::end(entry); ++entry) {
      const fs::path& file = entry->path();
      if (file.extension() != ".json" || !entry->is_regular_file()) continue;
      if (file.filename() == "results.json" || (entry.depth() == 0 && starts_like_results(file)))
        files.push_back(file);
    }
  } catch (const fs::filesystem_error& error) {
    refuse("cannot search {}: {}", name.string(), error.code().message());
  }
  if (files.empty()) refuse("there is no results.json in or below {}", name.string());
  // Runs of one second stay in this order, so earlier/9 must come before earlier/10, and both before their
  // folder.
  std::ranges::sort(files, {}, [](const fs::path& file) {
    return std::tuple(-std::distance(file.begin(), file.end()), file.native().size(), file.native());
  });
  return files;
}

bool holds_all_of(const StoredRun& whole, const StoredRun& shard) {
  if (whole.complete && !shard.complete) return false;
  return std::ranges::all_of(shard.results, [&](const Result& result) {
    const auto same_job = std::ranges::equal_range(whole.results, result.order, {}, &Result::order);
    return std::ranges::any_of(same_job, [&](const Result& merged) {
      return merged.output_hash == result.output_hash && merged.measurement == result.measurement &&
             (merged.status() == result.status() || merged.failed());
    });
  });
}

// A merged run starts when its first shard did. `wholes` are in order of time.
bool is_merged(const StoredRun& shard, const std::vector<StoredRun>& wholes) {
  const StoredRun* latest = nullptr;
  for (const StoredRun& whole : wholes) {
    if (whole.plan == shard.plan && whole.started <= shard.started) latest = &whole;
  }
  return latest != nullptr && holds_all_of(*latest, shard);
}

void add_shards(std::vector<FoundRun>& shards, std::vector<StoredRun>& runs) {
  std::set<int64_t> indices;
  std::vector<std::string> files;
  for (const FoundRun& shard : shards) {
    indices.insert(shard.run.shard);
    files.push_back(shard.file);
  }
  if (indices.size() == shards.size()) {
    runs.push_back(join_shards(read_shards(files, {}), std::nullopt));
  } else {
    for (FoundRun& shard : shards) runs.push_back(std::move(shard.run));
  }
}

}  // namespace

std::vector<StoredRun> find_runs(const std::vector<std::string>& names) {
  std::vector<FoundRun> found;
  for (const std::string& name : names) {
    for (fs::path& file : results_files(name)) found.push_back({std::move(file)});
  }
  parallel_for(std::ssize(found), [&](int64_t i) { found[i].run = read_run(found[i].file); });
  const auto start_of = [](const FoundRun& each) -> const std::string& { return each.run.started; };
  std::ranges::stable_sort(found, {}, start_of);

  std::vector<bool> repeated;
  for (auto each = found.begin(); each != found.end(); ++each) {
    const auto first = std::ranges::lower_bound(found, each->run.started, {}, start_of);
    // A baseline is a copy of a run, but for its mark.
    const bool accepted = std::exchange(each->run.accepted, false);
    const auto original = std::ranges::find(first, each, each->run, &FoundRun::run);
    original->accepted = original->accepted || accepted;
    repeated.push_back(original != each);
  }
  for (FoundRun& each : found) each.run.accepted = each.accepted;
  std::vector<StoredRun> runs;
  for (size_t i = 0; i < found.size(); ++i) {
    if (!repeated[i] && found[i].run.shards <= 1) runs.push_back(std::exchange(found[i].run, {}));
  }
  std::map<std::tuple<std::string, std::string, int64_t>, std::vector<FoundRun>> unmerged;
  for (size_t i = 0; i < found.size(); ++i) {
    const StoredRun& run = found[i].run;
    if (!repeated[i] && run.shards > 1 && !is_merged(run, runs))
      unmerged[{run.plan, run.label, run.shards}].push_back(found[i]);
  }
  for (auto& [plan, shards] : unmerged) add_shards(shards, runs);
  return runs;
}

}  // namespace moecheck
