#include "reports/identified.h"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "reports/summary.h"
#include "reports/text.h"

namespace moecheck {
namespace {

constexpr size_t kMostProfilesShown = 4;

}  // namespace

std::string identified_profile_name(const std::string& text) {
  return fmt::format("identified-{:012x}", XXH3_64bits(text.data(), text.size()) >> 16);
}

std::map<std::string, std::string> identified_profile_files(const StoredRun& run) {
  std::map<std::string, std::string> files;
  for (const Result& result : run.results) {
    if (!result.identified) continue;
    const Identified& found = *result.identified;
    if (!found.profile.empty()) files[identified_profile_name(found.profile) + ".json"] = found.profile;
    if (!found.nearest.empty())
      files[identified_profile_name(found.nearest) + ".nearest.json"] = found.nearest;
  }
  return files;
}

std::vector<std::string> identification_remarks(const StoredRun& run) {
  int64_t exact = 0;
  int64_t narrowed = 0;
  std::map<std::string, std::string> profiles;
  std::map<std::string, std::string> problems;  // the first of each backend and tactic
  for (const Result& result : run.results) {
    if (!result.identified) continue;
    const Identified& found = *result.identified;
    if (!found.problem.empty() && !found.broke)
      problems.try_emplace(subject_of(result), found.problem.substr(0, found.problem.find('\n')));
    if (found.profile.empty() || result.failed()) continue;
    ++(result.outcome.verdict() == Verdict::BitExact ? exact : narrowed);
    profiles[identified_profile_name(found.profile)] = found.profile;
  }
  std::vector<std::string> lines;
  if (!profiles.empty()) {
    lines.push_back(fmt::format("Identified {}{}: {} became bit-exact, and {} got a narrower bound.",
                                counted(std::ssize(profiles), "profile"),
                                profiles.size() > 1 ? ", for different kernels or layers" : "",
                                counted(exact, "result"), with_commas(narrowed)));
  }
  for (const auto& [name, text] : profiles) {
    if (profiles.size() <= kMostProfilesShown) lines.push_back(fmt::format("  {}: {}", name, text));
  }
  for (const auto& [subject, problem] : problems)
    lines.push_back(fmt::format("{} could not always be identified: {}", subject, problem));
  return lines;
}

}  // namespace moecheck
