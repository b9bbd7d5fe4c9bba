#include "harness/identify/describe.h"

#include <fmt/core.h>

#include <algorithm>

#include "reports/text.h"

namespace moecheck {
namespace {

std::string first_few(std::vector<std::string> items, size_t most, std::string_view separator) {
  if (items.size() > most) {
    const size_t rest = items.size() - most;
    items.resize(most);
    items.push_back(fmt::format("and {} more", rest));
  }
  return join(items, separator);
}

std::string fields_text(const Profile& profile) {
  std::vector<std::string> fields;
  const Params params = to_params(profile);
  for (const auto& [key, value] : params.entries()) {
    if (key != "format" && key != "name") fields.push_back(key + "=" + to_string(value));
  }
  return join(fields, " ");
}

std::string describe_fit(const Identification& found) {
  std::string text = labelled_line("profile", fields_text(found.profile));
  if (!found.named.empty()) text += labelled_line("same bits as", join(found.named, ", "));
  int64_t outputs = 0;
  for (const ProbeTally& tally : found.tallies) outputs += tally.outputs;
  text += labelled_line("confirmed on", fmt::format("{} fresh outputs; all {} from {} agree",
                                                    with_commas(found.confirmed_outputs),
                                                    with_commas(outputs), counted(found.calls, "call")));
  for (const Undecided& undecided : found.undecided)
    text += labelled_line("undecided", undecided.choice + ": " + first_few(undecided.alternatives, 4, " | "));
  if (!found.undecided.empty())
    text += labelled_line("", "Those gave the same bits, so any of them will do.");
  return text;
}

std::string describe_misfit(const Identification& found) {
  std::string text;
  if (found.finding == Finding::NothingFits) text = labelled_line("nearest", fields_text(found.profile));
  std::vector<std::string> agreeing;
  for (const ProbeTally& tally : found.tallies) {
    if (tally.differing == 0) {
      agreeing.push_back(tally.name);
      continue;
    }
    text += labelled_line("differs", fmt::format("{}: {} of {} outputs", tally.name,
                                                 with_commas(tally.differing), with_commas(tally.outputs)));
  }
  if (!agreeing.empty()) text += labelled_line("agrees", join(agreeing, ", "));
  if (!found.odd_gates.empty()) {
    std::vector<std::string> gates;
    gates.reserve(found.odd_gates.size());
    for (const float gate : found.odd_gates) gates.push_back(fmt::format("{}", gate));
    text += labelled_line("activation", "differs at g = " + first_few(gates, 16, ", "));
  }

  return text;
}

}  // namespace

std::string labelled_line(std::string_view label, std::string_view text) {
  return fmt::format("  {:<14}{}\n", label, plain_text(text));
}

std::string describe_partial_fit(const Profile& shown) {
  std::vector<std::string> open;
  open.reserve(shown.open.size());
  for (const ProfileField field : shown.open) open.push_back(kProfileFieldNames.name(field));
  return labelled_line("established", fields_text(shown)) + labelled_line("still open", join(open, ", "));
}

std::string describe_shape(const CaseLine& line) {
  return fmt::format("{} tokens={} experts={} top_k={} hidden={} intermediate={}", scheme_label(line.scheme),
                     line.tokens, line.experts, line.top_k(), line.hidden, line.intermediate);
}

std::string describe(const Identification& identification, const CaseLine& line) {
  const bool fits = identification.finding == Finding::Identified;
  std::string text = fits ? describe_fit(identification) : describe_misfit(identification);
  if (identification.probed == line) return text;
  const char* outcome =
      identification.confirmed == line ? ", then run at full size" : " only: not at full size";
  return text +
         labelled_line("probed at", fmt::format("hidden={} intermediate={}{}", identification.probed.hidden,
                                                identification.probed.intermediate, outcome));
}

}  // namespace moecheck
