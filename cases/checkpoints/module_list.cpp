#include "cases/checkpoints/module_list.h"

#include <fnmatch.h>

#include <algorithm>

#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr std::string_view kRegexMark = "re:";

bool has_any_of(std::string_view text, std::string_view characters) {
  return text.find_first_of(characters) != std::string_view::npos;
}

bool mentions(std::string_view text, std::string_view word) {
  return text.find(word) != std::string_view::npos;
}

// Such a pattern also matches a name for what it lacks, so a spelling that the producer never saw can match.
bool is_negated(std::string_view regex) { return mentions(regex, "(?!") || mentions(regex, "(?<!"); }

std::string without_outer_dots(std::string_view name) {
  while (name.starts_with('.')) name.remove_prefix(1);
  while (name.ends_with('.')) name.remove_suffix(1);
  return std::string(name);
}

// "layers.1" is such a run of "model.layers.1.mlp", and not of "model.layers.10.mlp".
bool has_run_of_parts(const std::set<std::string, std::less<>>& runs, std::string_view name) {
  for (size_t first = 0; first < name.size(); first = std::min(name.find('.', first), name.size()) + 1) {
    for (size_t end = first + 1; end <= name.size(); ++end) {
      if ((end == name.size() || name[end] == '.') && runs.contains(name.substr(first, end - first)))
        return true;
    }
  }
  return false;
}

}  // namespace

void ModuleList::add(const std::string& entry, ListSyntax syntax) {
  const bool has_wildcard = has_any_of(entry, "*?[");
  // No module's name has these characters, and no glob needs them.
  const bool only_regex = has_any_of(entry, "\\^$+|(){}") || entry.starts_with(".*");
  if (entry.starts_with(kRegexMark)) {
    patterns_.push_back({.entry = entry, .regex = PythonRegex(entry.substr(kRegexMark.size()))});
  } else if (only_regex || (syntax == ListSyntax::Transformers && has_wildcard && !entry.starts_with('*'))) {
    const PythonRegex alone(entry);  // refuses "a)(b", which would compile between the brackets below
    patterns_.push_back({.entry = entry,
                         .regex = PythonRegex(fmt::format(R"((?:{})(?:(?<=\.)|(?=\.|$)))", entry)),
                         .misplaced = syntax != ListSyntax::Transformers});
  } else if (has_wildcard) {
    patterns_.push_back({.entry = entry, .glob = entry, .misplaced = syntax == ListSyntax::Exact});
  } else if (syntax == ListSyntax::Exact) {
    whole_names_.insert(entry);
  } else if (has_any_of(entry, "0123456789")) {
    // It names one layer's module, and "layers.1" does not mean layer 10, so only whole parts count.
    name_parts_.insert(without_outer_dots(entry));
  } else if (const std::string name = without_outer_dots(entry); !name.empty()) {
    for (const std::string& glob : {name, "*." + name}) patterns_.push_back({.entry = entry, .glob = glob});
    if (syntax == ListSyntax::Substring)
      patterns_.push_back({.entry = entry, .glob = "*" + entry + "*", .parents_only = true});
  }
}

bool ModuleList::matches(const Pattern& pattern, const std::string& name) {
  if (pattern.regex) return pattern.regex->matches(name);
  // Most globs name one layer, and comparing their start is far cheaper than fnmatch().
  const std::string_view start = std::string_view(pattern.glob).substr(0, pattern.glob.find_first_of("*?["));
  return name.starts_with(start) && (::fnmatch(pattern.glob.c_str(), name.c_str(), 0) == 0 ||
                                     ::fnmatch((pattern.glob + ".*").c_str(), name.c_str(), 0) == 0);
}

bool ModuleList::matches(const Pattern& pattern, const Spellings& spellings, bool routed) {
  const auto match = [&](const std::string& name) { return matches(pattern, name); };
  if (pattern.parents_only) return std::ranges::any_of(spellings.parents, match);
  const auto count = std::ranges::count_if(spellings.linears, match);
  if (!is_negated(pattern.entry)) {
    // Frameworks hold all routed experts in one module, so its name stands for them.
    return count > 0 || std::ranges::any_of(spellings.fused, match) ||
           (routed && std::ranges::any_of(spellings.parents, match));
  }
  if (count > 0 && count < std::ssize(spellings.linears)) {
    refuse("the pattern '{}' matches '{}' but not '{}', and the configuration does not say which is its name",
           printable(pattern.entry), *std::ranges::find_if(spellings.linears, match),
           *std::ranges::find_if_not(spellings.linears, match));
  }
  return count > 0;
}

bool ModuleList::has_name(const Spellings& spellings, bool routed) const {
  const auto is_whole = [&](const std::string& name) { return whole_names_.contains(name); };
  const auto is_listed = [&](const std::string& name) {
    return is_whole(name) || (!name_parts_.empty() && has_run_of_parts(name_parts_, name));
  };
  return std::ranges::any_of(spellings.linears, is_listed) ||
         std::ranges::any_of(spellings.fused, is_listed) ||
         (routed && std::ranges::any_of(spellings.parents, is_whole));
}

// Empty if the pattern matches the linear under only some of its names, and may not have meant it.
std::optional<bool> ModuleList::means(const Pattern& pattern, const LinearNames& names) {
  const bool as_stored = matches(pattern, names.stored, names.routed);
  if (names.renamed.linears.empty()) return as_stored;
  const bool names_own_block =
      !names.block.empty() && names.block != "mlp" && mentions(pattern.entry, names.block);
  if (is_negated(pattern.entry)) {
    if (names_own_block || as_stored == matches(pattern, names.renamed, names.routed)) return as_stored;
    return {};
  }
  if (as_stored || !matches(pattern, names.renamed, names.routed)) return as_stored;
  // "*.mlp.*" may mean only the dense layers, in a model whose files call the MoE block otherwise.
  if (names_own_block || mentions(pattern.entry, "expert")) return true;
  return {};
}

bool ModuleList::holds(const LinearNames& names) const {
  if (has_name(names.stored, names.routed)) return true;
  const Pattern* doubtful = nullptr;
  for (const Pattern& pattern : patterns_) {
    const std::optional<bool> meant = means(pattern, names);
    if (meant == true && !pattern.misplaced) return true;
    if (meant != false) doubtful = &pattern;
  }
  if (has_name(names.renamed, names.routed)) return true;
  if (doubtful == nullptr) return false;
  refuse("it is unclear whether '{}' means '{}': {}", printable(doubtful->entry),
         names.stored.linears.front(),
         doubtful->misplaced
             ? "this list takes a pattern of that kind only as a regular expression after 're:'"
             : "frameworks rename that linear on loading, and it matches only one of the two names");
}

}  // namespace moecheck
