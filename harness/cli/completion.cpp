#include "harness/cli/completion.h"

#include <fmt/core.h>

#include "cases/suite.h"
#include "harness/backend/locate.h"
#include "harness/cli/list.h"
#include "reference/core/error.h"
#include "reference/layer/named_profiles.h"

namespace moecheck {
namespace {

using Names = std::vector<std::string>;

const std::map<std::string, std::string_view>& completion_scripts() {
  static const std::map<std::string, std::string_view> scripts{
      {"bash",
       R"(_moecheck() { mapfile -t COMPREPLY < <("$1" __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null); }
complete -o default -F _moecheck moecheck)"},
      {"zsh",
       R"zsh(_moecheck() { compadd -- ${(f)"$("$words[1]" __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"} || _files; }
compdef _moecheck moecheck)zsh"},
      {"fish",
       R"(complete -c moecheck -a '(moecheck __complete (commandline -opc)[2..] (commandline -ct | string collect -a) 2>/dev/null)')"}};
  return scripts;
}

Names names_in(const auto& table) {
  Names names;
  for (const auto& row : table) names.emplace_back(row.name);
  return names;
}

Names keys_in(const auto& map) {
  Names names;
  for (const auto& [name, value] : map) names.push_back(name);
  return names;
}

Names values_after(const std::string& word) {
  if (word == "--scheme" || word == "--require") return scheme_names();
  if (word == "--model") return names_in(model_presets());
  if (word == "--profile") return names_in(named_profiles());
  if (word == "--suite" || word == "suites") return suite_names();
  if (word == "list") return list_topics();
  if (word == "completion") return keys_in(completion_scripts());
  if (word != "--backend") return {};
  Names names = built_in_backends();
  std::ranges::copy(adapter_backends(), std::back_inserter(names));
  return names;
}

}  // namespace

ExitCode print_completion_script(const std::string& shell) {
  if (!completion_scripts().contains(shell)) refuse_unknown("shell", shell, keys_in(completion_scripts()));
  fmt::print("{}\n", completion_scripts().at(shell));
  return ExitCode::Passed;
}

ExitCode print_completions(const std::map<std::string, Names>& options, const Names& words) {
  const std::string typed = words.empty() ? "" : words.back();
  Names candidates;
  if (words.size() <= 1) {
    candidates = keys_in(options);
  } else if (!typed.starts_with('-')) {
    candidates = values_after(words[words.size() - 2]);
  } else if (options.contains(words.front())) {
    candidates = options.at(words.front());
  }
  // Of a list such as "bf16,fp8", the last item is completed.
  const std::string earlier = typed.substr(0, typed.rfind(',') + 1);
  for (const std::string& candidate : candidates) {
    if ((earlier + candidate).starts_with(typed)) fmt::print("{}{}\n", earlier, candidate);
  }
  return ExitCode::Passed;
}

}  // namespace moecheck
