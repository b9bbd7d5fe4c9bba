// A list of modules in a quantization's configuration, such as `ignore` or `targets`.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cases/checkpoints/module_names.h"
#include "cases/checkpoints/python_regex.h"

namespace moecheck {

// How a producer reads an entry. In each, "re:" starts a regular expression.
enum class ListSyntax : uint8_t {
  Exact,         // compressed-tensors: a linear's whole name
  Glob,          // Quark: a glob or whole parts of a name, which also cover the modules under them
  Substring,     // ModelOpt and AWQ: the same, or any piece of the name of the experts' module
  Transformers,  // `fp8` and others: whole parts of a name, or a regular expression that ends at a dot
};

class ModuleList {
 public:
  // Refuses a regular expression that cannot be matched as Python would.
  void add(const std::string& entry, ListSyntax syntax);
  // Refuses if that depends on what the configuration does not say.
  bool holds(const LinearNames& names) const;

 private:
  struct Pattern {
    std::string entry;  // as it is in the file
    std::optional<PythonRegex> regex;
    std::string glob;  // if there is no `regex`
    bool parents_only = false;
    bool misplaced = false;  // a pattern in a list whose producer would take it for a plain name
  };

  static bool matches(const Pattern& pattern, const std::string& name);
  static bool matches(const Pattern& pattern, const Spellings& spellings, bool routed);
  static std::optional<bool> means(const Pattern& pattern, const LinearNames& names);
  bool has_name(const Spellings& spellings, bool routed) const;

  // Sets, since some lists name every linear of every expert.
  std::set<std::string, std::less<>> whole_names_;
  std::set<std::string, std::less<>> name_parts_;
  std::vector<Pattern> patterns_;
};

}  // namespace moecheck
