#include "harness/cli/merge.h"

#include <fmt/core.h>

#include "harness/runs/across_cases.h"
#include "harness/runs/join_shards.h"
#include "reports/console.h"
#include "reports/text.h"

namespace moecheck {

ExitCode run_merge(const std::vector<std::string>& shards, const std::filesystem::path& out) {
  const std::vector<StoredShard> stored = read_shards(shards, out);
  std::optional<RunFolder> folder;
  if (!out.empty()) folder.emplace(out).set_earlier_run_aside();
  const StoredRun run = join_shards(stored, folder);
  if (folder) folder->write_reports(run);

  for (const Result& result : run.results) {
    if (result.failed()) fmt::print("{}", result_line(result));
  }
  fmt::print("{}{}", groups_text(run), summary_text(run));
  if (folder) fmt::print("Report: {}\n", plain_text((out / "report.html").string()));
  return exit_code_of(run);
}

}  // namespace moecheck
