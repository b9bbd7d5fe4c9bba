#include "reports/command_words.h"

#include <algorithm>

namespace moecheck {

std::vector<std::string> without_options(const std::vector<std::string>& words,
                                         const std::vector<std::string>& options) {
  std::vector<std::string> kept;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string option = words[i].substr(0, words[i].find('='));
    if (std::ranges::count(options, option) == 0) {
      kept.push_back(words[i]);
    } else if (option == words[i]) {
      ++i;
    }
  }
  return kept;
}

std::vector<std::string> only_options(const std::vector<std::string>& words,
                                      const std::vector<std::string>& options) {
  std::vector<std::string> kept;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string option = words[i].substr(0, words[i].find('='));
    if (std::ranges::count(options, option) == 0) continue;
    kept.push_back(words[i]);
    if (option == words[i] && i + 1 < words.size()) kept.push_back(words[++i]);
  }
  return kept;
}

std::vector<std::string> request_in(const std::vector<std::string>& words) {
  std::vector<std::string> request = without_options(words, {"--shard", "--out"});
  for (const char* flag : {"--resume", "-x", "--exitfirst"}) std::erase(request, flag);
  return request;
}

}  // namespace moecheck
