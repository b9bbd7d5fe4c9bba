// Checks every row of a library's tuning tables.
#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <set>

#include "harness/cli/run_commands.h"
#include "reference/core/error.h"
#include "reports/text.h"

namespace moecheck {
namespace {

using TunedTables = std::map<std::string, std::vector<TunedRow>>;

// Nothing if the backend cannot start.
std::optional<TunedTables> read_tuned_tables(const BackendChoice& choice) {
  if (choice.backends.size() != 1) refuse("certify needs one --backend");
  RunLog unused({});
  const std::vector<BackendUnderTest> started =
      start_backends(choice, false, std::make_shared<WeightCache>(), unused);
  const BackendRecord& record = unused.run().backends.front();
  const TuningTables answer =
      started.empty() ? TuningTables{{Skipped{record.problem}}} : started.front().backend->tuning_tables();
  if (!answer.ok()) {
    fmt::print("{}\n", plain_text(fmt::format("Nothing was checked: {} gave no tables: {}", record.name,
                                              answer.message())));
    return std::nullopt;
  }
  TunedTables tables;
  for (const TunedRow& row : answer.rows) tables[row.table].push_back(row);
  return tables;
}

// The names of vLLM's tables hold brackets, so a whole name matches as it is.
void keep_wanted(TunedTables& tables, const std::vector<std::string>& patterns, const Shard& shard) {
  std::vector<std::string> names;
  for (const auto& [name, rows] : tables) names.push_back(name);
  std::set<std::string> wanted;
  for (const std::string& pattern : patterns) {
    const auto matches = [&](const std::string& name) {
      return name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    if (std::ranges::none_of(names, matches)) refuse_unknown("table", pattern, names);
    std::ranges::copy_if(names, std::inserter(wanted, wanted.end()), matches);
  }
  int64_t index = 0;
  for (const std::string& name : names) {
    const bool is_wanted = patterns.empty() || wanted.contains(name);
    if (!is_wanted || (shard.count > 0 && index++ % shard.count != shard.index)) tables.erase(name);
  }
}

// A tile that is off shows at zero tolerance on a lattice, so each case is also run on one.
std::vector<std::string> with_lattices(const std::vector<std::string>& cases) {
  std::vector<std::string> lines;
  for (const std::string& text : cases) {
    CaseLine line = parse_case_line(text);
    lines.push_back(to_string(line));
    line.data = Data::Lattice;
    if (!lattice_obstacle(line)) lines.push_back(to_string(line));
  }
  return lines;
}

// Why the row is not certified; nothing if it is.
std::optional<std::string> objection_to(const TunedRow& row, const StoredRun& run) {
  if (row.cases.empty()) return "it has no case";
  for (const std::string& line : row.cases) {
    const auto result = std::ranges::find_if(
        run.results, [&](const Result& r) { return r.case_line == line && r.tactic == row.tactic; });
    if (result == run.results.end()) return "it did not run";
    if (!result->outcome.is_proof()) return fmt::format("{} on '{}'", name_of(result->status()), line);
    if (result->config != fmt::format("{}[{}]", row.table, row.row))
      return fmt::format("'{}' ran with {}", line, result->config.empty() ? "no row" : result->config);
  }
  return std::nullopt;
}

void conclude_tables(const TunedTables& tables, RunLog& log) {
  std::vector<std::vector<std::string>> summary{{"table", "rows", "certified"}};
  for (const auto& [name, rows] : tables) {
    Unmet unmet{UnmetKind::NotCertified, log.run().backends.front().name, name};
    for (const TunedRow& row : rows) {
      const std::optional<std::string> objection = objection_to(row, log.run());
      if (objection && unmet.count++ == 0) unmet.detail = fmt::format("row {}: {}", row.row, *objection);
    }
    if (unmet.count > 0) log.add_unmet(unmet);
    summary.push_back({name, with_commas(std::ssize(rows)),
                       unmet.count == 0 ? "all" : with_commas(std::ssize(rows) - unmet.count)});
  }
  log.show(plain_text("\n" + text_table(summary)));
}

}  // namespace

ExitCode run_certify(RunRequest options, const std::vector<std::string>& patterns) {
  check_backend_names(options.backends);
  std::optional<TunedTables> tables = read_tuned_tables(options.backends);
  if (!tables) return ExitCode::NothingChecked;
  keep_wanted(*tables, patterns, std::exchange(options.log.shard, {}));
  if (tables->empty()) {
    fmt::print("Nothing was checked: there is no tuning table for this device.\n");
    return ExitCode::NothingChecked;
  }
  for (auto& [name, rows] : *tables) {
    for (TunedRow& row : rows) {
      row.cases = with_lattices(row.cases);
      std::ranges::copy(row.cases, std::back_inserter(options.selection.lines));
      if (std::ranges::count(options.backends.tactics, row.tactic) == 0)
        options.backends.tactics.push_back(row.tactic);
    }
  }
  Run run(options, Purpose::Check, "", "certify");
  for (const Job& job : run.jobs()) {
    if (run.must_stop()) break;
    // Other batches would only take other rows.
    run.perform(job, [&](const Case& test) {
      return run.examiner().examine(*job.tested->backend, test, job.tactic, Properties::Cheap);
    });
  }
  conclude_tables(*tables, run.log());
  return run.log().finish();
}

}  // namespace moecheck
