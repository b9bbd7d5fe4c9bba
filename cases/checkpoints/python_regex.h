// Regular expressions that were written for Python's `re`, as those in a config.json are.
#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace moecheck {

class PythonRegex {
 public:
  // Refuses a pattern that does not compile, or that PCRE2 and Python would read differently.
  explicit PythonRegex(std::string pattern);

  // Matches as Python's re.match() does, which anchors only the start. Refuses a pattern that backtracks too
  // long on `text`.
  bool matches(std::string_view text) const;

 private:
  std::string pattern_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace moecheck
