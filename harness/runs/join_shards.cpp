#include "harness/runs/join_shards.h"

#include <algorithm>

#include "harness/runs/across_cases.h"
#include "harness/runs/shard.h"
#include "harness/store/run_file.h"
#include "harness/store/same_request.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reports/text.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

// A whole run is its own only shard.
int64_t shard_count(const StoredRun& run) { return std::max<int64_t>(run.shards, 1); }

std::string shard_title(const StoredShard& shard) {
  return fmt::format("shard {}/{} ({}, on {})", shard.run.shard, shard_count(shard.run), shard.name,
                     shard.run.host);
}

StoredShard read_shard(const std::string& name, const fs::path& out) {
  std::error_code unusable;
  const fs::path folder =
      fs::is_directory(name, unusable) ? fs::path(name) : fs::absolute(name).parent_path();
  StoredShard shard{name, folder, read_run(name)};
  const StoredRun& run = shard.run;
  if (run.shards < 0 || run.shards > kMostShards || run.shard < 0 || run.shard >= shard_count(run))
    refuse("{} claims to be shard {}/{}, which no run has", name, run.shard, run.shards);
  const auto is_out_of_range = [](int64_t order) { return order < 0 || order > INT64_MAX / 2; };
  if (std::ranges::any_of(run.results, is_out_of_range, &Result::order))
    refuse("{} has a result whose 'order' is out of range", name);
  if (fs::equivalent(folder, out, unusable))
    refuse("{} holds one of the shards: give --out another folder", out.string());
  return shard;
}

// The first of those that the most others agree with.
template <typename Differs>
const StoredShard& most_typical(const std::vector<StoredShard>& shards, Differs differs) {
  std::vector<std::pair<const StoredShard*, int64_t>> kinds;
  for (const StoredShard& shard : shards) {
    const auto kind =
        std::ranges::find_if(kinds, [&](const auto& known) { return !differs(known.first->run, shard.run); });
    // One that was stopped before its backends started has nothing to say about them.
    const int64_t vote = shard.run.backends.empty() ? 0 : 1;
    (kind != kinds.end() ? *kind : kinds.emplace_back(&shard, 0)).second += vote;
  }
  return *std::ranges::max_element(kinds, {}, [](const auto& kind) { return kind.second; })->first;
}

// The command that gives the same run in one piece.
std::string whole_command(std::vector<std::string> request, const std::optional<RunFolder>& out) {
  if (out) request.insert(request.end(), {"--out", out->path().string()});
  return shell_command(request);
}

void add_header(StoredRun& whole, const StoredShard& shard) {
  const StoredRun& run = shard.run;
  whole.started = std::min(whole.started, run.started);
  add_host(whole, run.host);
  for (const Device& device : run.devices) {
    const auto known = std::ranges::find(whole.devices, device.name, &Device::name);
    if (known == whole.devices.end()) {
      whole.devices.push_back(device);
    } else if (!known->bandwidth) {
      *known = device;
    }
  }
  const std::vector<Unmet> settled_anew = unmet_across_cases(run);
  for (const Unmet& unmet : run.unmet) {
    if (std::ranges::count(settled_anew, unmet) + std::ranges::count(whole.unmet, unmet) == 0)
      whole.unmet.push_back(unmet);
  }
  if (!run.complete) {
    whole.complete = false;
    whole.unmet.push_back({UnmetKind::ShardIncomplete, "", shard_title(shard), std::ssize(run.results)});
  }
  if (const auto difference = other_backends(whole, run); difference && !run.backends.empty())
    whole.unmet.push_back({UnmetKind::ShardDiffers, "", shard_title(shard), 0, *difference});
  // So that two shards are compared also in code that the typical one never loaded.
  for (const BackendRecord& backend : run.backends) {
    const auto known = std::ranges::find(whole.backends, backend.name, &BackendRecord::name);
    if (known != whole.backends.end()) known->loaded.insert(backend.loaded.begin(), backend.loaded.end());
  }
}

void name_missing_shards(StoredRun& whole, const std::vector<StoredShard>& shards) {
  const int64_t count = shard_count(shards.front().run);
  std::vector<std::string> missing;
  for (int64_t index = 0; index < count; ++index) {
    if (!std::ranges::binary_search(shards, index, {},
                                    [](const StoredShard& shard) { return shard.run.shard; }))
      missing.push_back(fmt::format("{}/{}", index, count));
  }
  if (missing.empty()) return;
  whole.complete = false;
  whole.unmet.push_back({UnmetKind::ShardsMissing, "", join(missing, ", "), std::ssize(missing)});
}

void add_results(StoredRun& whole, const std::vector<StoredShard>& shards,
                 const std::optional<RunFolder>& out) {
  std::vector<std::pair<const Result*, const StoredShard*>> all;
  for (const StoredShard& shard : shards) {
    for (const Result& result : shard.run.results) all.emplace_back(&result, &shard);
  }
  std::ranges::stable_sort(all, {}, [](const auto& entry) { return entry.first->order; });
  OneQuantizerRule rule;
  int64_t overlaps = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    const auto [stored, shard] = all[i];
    if (i > 0 && all[i - 1].first->order == stored->order && all[i - 1].second != shard) ++overlaps;
    Result result = *stored;
    result.order += overlaps;
    if (out && result.failed()) out->copy_failure_files(shard->folder, stored->order, result);
    rule.apply(result);
    whole.results.push_back(std::move(result));
  }
  if (overlaps > 0) whole.unmet.push_back({UnmetKind::ShardsOverlap});
}

}  // namespace

std::vector<StoredShard> read_shards(const std::vector<std::string>& names, const fs::path& out) {
  std::vector<StoredShard> shards;
  shards.reserve(names.size());
  for (const std::string& name : names) shards.push_back(read_shard(name, out));

  const StoredShard& typical = most_typical(shards, other_request);
  std::map<int64_t, std::string> seen;
  std::string problems;
  for (const StoredShard& shard : shards) {
    if (const auto difference = other_request(typical.run, shard.run)) {
      problems +=
          fmt::format("\n  {} is not of the same run as {}: {}", shard.name, typical.name, *difference);
    } else if (const auto [first, is_new] = seen.try_emplace(shard.run.shard, shard.name); !is_new) {
      problems += fmt::format("\n  shard {}/{} is given twice: {} and {}", shard.run.shard,
                              shard_count(shard.run), first->second, shard.name);
    }
  }
  if (!problems.empty()) refuse("these are not the shards of one run:{}", problems);
  std::ranges::sort(shards, {}, [](const StoredShard& shard) { return shard.run.shard; });
  return shards;
}

StoredRun join_shards(const std::vector<StoredShard>& shards, const std::optional<RunFolder>& out) {
  StoredRun whole = most_typical(shards, other_backends).run;
  whole.command = whole_command(whole.request, out);
  whole.shard = whole.shards = 0;
  whole.complete = true;
  whole.host.clear();
  whole.unmet.clear();
  whole.results.clear();
  for (const StoredShard& shard : shards) add_header(whole, shard);
  name_missing_shards(whole, shards);
  add_results(whole, shards, out);
  conclude(whole);
  return whole;
}

}  // namespace moecheck
