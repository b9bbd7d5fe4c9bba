#include "harness/cli/excuse.h"

#include "harness/diagnose/groups.h"
#include "harness/store/known_failures_file.h"
#include "harness/store/run_file.h"
#include "reference/core/error.h"
#include "reports/text.h"

namespace moecheck {

ExitCode run_excuse(const ExcuseOptions& options) {
  StoredRun run = read_run(options.run);
  if (!run.complete || run.shards > 0)
    refuse("{} is not a whole run; finish it, or merge its shards, first", options.run);
  if (run.groups.empty()) group_failures(run, true);
  const int64_t groups = std::ssize(run.groups);
  if (groups == 0) refuse("{} has no failure to excuse", options.run);
  if (!options.group && groups > 1)
    refuse("{} has {} groups of failures; choose one with --group", options.run, groups);
  const int64_t number = options.group.value_or(1);
  if (number > groups)
    refuse("{} has {} of failures, so there is no group {}", options.run, counted(groups, "group"), number);
  if (const auto example = static_cast<size_t>(run.groups[number - 1].example);
      example >= run.results.size() || !run.results[example].failed())
    refuse("{} is damaged: the example of group {} is no failure", options.run, number);
  KnownFailure entry = entry_for_group(run, number);
  entry.reason = options.reason;
  if (add_known_failure(options.known, entry))
    fmt::print("The file was written anew. The old one is in the folder 'earlier' beside it.\n");
  fmt::print("{} now excuses {} with:\n{}\n", plain_text(options.known),
             counted(run.groups[number - 1].failures, "failure"), plain_text(entry_json(entry)));
  return ExitCode::Passed;
}

}  // namespace moecheck
