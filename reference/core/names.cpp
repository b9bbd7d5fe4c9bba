#include "reference/core/names.h"

#include <algorithm>
#include <numeric>

#include "reference/core/error.h"

namespace moecheck {
namespace {

char fold(char c) {
  if (c == '-') return '_';
  return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replaced = diagonal + (fold(letter) == fold(b[j]) ? 0 : 1);
      diagonal = std::exchange(row[j + 1], std::min({replaced, row[j] + 1, row[j + 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

bool same_name(std::string_view a, std::string_view b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](char x, char y) { return fold(x) == fold(y); });
}

void refuse_unknown(std::string_view kind, std::string_view name, const std::vector<std::string>& known) {
  constexpr size_t kLongestShown = 80;
  name = name.substr(0, kLongestShown);
  std::string suggestion;
  size_t nearest = std::max<size_t>(2, name.size() / 3) + 1;
  for (const std::string& candidate : known) {
    const size_t distance = edit_distance(name, candidate);
    if (distance >= nearest) continue;
    nearest = distance;
    suggestion = fmt::format("; did you mean '{}'?", candidate);
  }
  refuse("unknown {} '{}'{} (known: {})", kind, name, suggestion, join(known, ", "));
}

std::vector<std::string> split_list(std::string_view text, char separator) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::vector<std::string> items;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    const std::string_view item = text.substr(0, end);
    if (const size_t first = item.find_first_not_of(kSpace); first != std::string_view::npos) {
      items.emplace_back(item.substr(first, item.find_last_not_of(kSpace) + 1 - first));
    }
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return items;
}

std::string join(const std::vector<std::string>& items, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += separator;
    text += items[i];
  }
  return text;
}

}  // namespace moecheck
