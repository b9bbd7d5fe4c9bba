#include "harness/cli/shared_options.h"

#include <charconv>
#include <cmath>

#include "harness/store/baseline_file.h"
#include "harness/store/known_failures_file.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

// "3" or "3%" is 0.03.
double share_from_percent(std::string_view option, std::string_view text) {
  const std::string_view number = text.substr(0, text.size() - (text.ends_with('%') ? 1 : 0));
  double percent = 0;
  const auto [end, error] = std::from_chars(number.begin(), number.end(), percent);
  if (error != std::errc() || end != number.end() || !std::isfinite(percent) || percent < 0)
    refuse("{} takes a percentage such as 3 or 0.5, not '{}'", option, text);
  return percent / 100;
}

std::filesystem::path resolved_path(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path resolved = weakly_canonical(absolute(path, error), error);
  return error ? path : resolved;
}

}  // namespace

GateRules gate_rules(const RuleOptions& options) {
  GateRules rules;
  if (!options.threshold.empty())
    rules.slowdown.threshold = share_from_percent("--threshold", options.threshold);
  if (!options.noise.empty()) rules.slowdown.process_noise = share_from_percent("--noise", options.noise);
  if (!options.known.empty()) rules.known = read_known_failures(options.known);
  return rules;
}

void prepare_markdown_file(const std::string& markdown, const std::vector<std::string>& inputs) {
  const std::filesystem::path file = resolved_path(markdown);
  for (const std::string& input : inputs) {
    if (!input.empty() && (file == resolved_path(input) || file == resolved_path(results_file_of(input))))
      refuse("--markdown would overwrite {}", input);
  }
  std::error_code error;
  if (is_directory(file, error)) refuse("--markdown takes a file, and {} is a folder", markdown);
  if (!exists(file, error)) create_directories(file.parent_path(), error);
  if (error) refuse("cannot write {}: {}", markdown, error.message());
}

std::string commit_url_prefix(const std::string& typed) {
  if (typed.empty()) return typed;
  if (!typed.starts_with("https://") && !typed.starts_with("http://"))
    refuse(
        "--commit-url takes the address that comes before a commit's name, such as "
        "https://HOST/OWNER/REPO/commit/, not '{}'",
        printable(typed));
  return typed.ends_with('/') || typed.ends_with('=') ? typed : typed + "/";
}

}  // namespace moecheck
