#include "reports/gate/names.h"

#include <fnmatch.h>

#include <algorithm>

namespace moecheck {

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  while (!text.empty()) {
    const size_t length = std::min(text.find_first_of(" \t\n"), text.size());
    if (length > 0) words.emplace_back(text.substr(0, length));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return words;
}

std::string folded_name(std::string_view name) {
  std::string folded;
  for (const std::string& word : words_of(name)) folded += (folded.empty() ? "" : " ") + word;
  for (char& c : folded) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
    if (c == '-') c = '_';
  }
  return folded;
}

bool fits_wildcards(std::string_view pattern, const std::string& text) {
  std::string escaped;
  for (const char c : pattern) {
    if (c == '?' || c == '[' || c == '\\') escaped += '\\';
    escaped += c;
  }
  return fnmatch(escaped.c_str(), text.c_str(), 0) == 0;
}

}  // namespace moecheck
