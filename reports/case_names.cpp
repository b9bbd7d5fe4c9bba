#include "reports/case_names.h"

#include <charconv>

#include "reports/gate/names.h"

namespace moecheck {
namespace {

void append_word(std::string& text, const std::string& word) { text += (text.empty() ? "" : " ") + word; }

}  // namespace

std::string short_case(const std::string& line) {
  std::string text;
  for (const std::string& word : words_of(line)) {
    if (word != "data=dense" && word != "seed=0" && word != "v=1") append_word(text, word);
  }
  return text;
}

CasePlace place_of_case(const Result& result) {
  CasePlace place;
  std::string sizes;
  for (const std::string& word : words_of(short_case(result.case_line))) {
    const size_t equals = word.find('=');
    const std::string key = equals == std::string::npos ? "" : word.substr(0, equals);
    if (key == "sample") continue;  // how many rows are checked, which follows from the batch size
    if (int64_t tokens = 0;
        key == "tokens" &&
        std::from_chars(&word[equals + 1], word.data() + word.size(), tokens).ec == std::errc()) {
      place.tokens = tokens;
      continue;
    }
    append_word(place.layer, word);
    if (key.empty() && word != result.scheme) append_word(place.model, word);
    if (key == "op" || key == "experts" || key == "hidden" || key == "intermediate") append_word(sizes, word);
  }
  if (place.model.empty()) place.model = sizes.empty() ? place.layer : sizes;
  return place;
}

}  // namespace moecheck
