#include "reports/json_text.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>

#include "reports/results_json.h"

namespace moecheck {
namespace {

constexpr int kDeepestNesting = 32;
constexpr size_t kLongestQuote = 40;

bool is_plain_ascii(char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }

// A year of runs holds ten million samples, on which nlohmann's lexer spends seconds. So that one gets only
// the strings that have escapes or are not ASCII.
class TreeParser {
 public:
  explicit TreeParser(std::string_view text) : text_(text), rest_(text) {}

  JsonNode document() {
    if (has_too_many_values(text_))
      throw ResultsError(fmt::format("it holds more than {} values", kMostResultValues));
    take("\xEF\xBB\xBF");
    JsonNode root;
    read_value(root, 0);
    skip_space();
    if (!rest_.empty()) expected("the end");
    return root;
  }

 private:
  [[noreturn]] void fail(const std::string& cause) const {
    const auto line = 1 + std::ranges::count(text_.substr(0, text_.size() - rest_.size()), '\n');
    throw ResultsError(fmt::format("line {}: {}", line, cause));
  }

  [[noreturn]] void expected(std::string_view what) const {
    if (rest_.empty()) fail(text_.empty() ? "it is empty" : "it is cut off");
    const std::string_view found = rest_.substr(0, std::min(rest_.find_first_of("\r\n"), kLongestQuote));
    fail(fmt::format("it is not JSON, or is cut off: {} should be at '{}'", what, found));
  }

  bool take(std::string_view token) {
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  // Comments too.
  void skip_space() {
    while (!rest_.empty()) {
      const char c = rest_.front();
      if (c == ' ' || c == '\n' || c == '\t' || c == '\r') {
        rest_.remove_prefix(1);
      } else if (c == '#' || rest_.starts_with("//")) {
        rest_.remove_prefix(std::min(rest_.find_first_of("\r\n"), rest_.size()));
      } else if (take("/*")) {
        const size_t end = rest_.find("*/");
        if (end == std::string_view::npos) fail("a comment never ends");
        rest_.remove_prefix(end + 2);
      } else {
        return;
      }
    }
  }

  bool take_mark(char mark) {
    skip_space();
    return take({&mark, 1});
  }

  // The last item may have a comma after it.
  template <typename ReadItem>
  void read_items(char closer, int depth, const ReadItem& read_item) {
    if (depth == kDeepestNesting) fail(fmt::format("it is nested more than {} deep", kDeepestNesting));
    while (!take_mark(closer)) {
      read_item();
      if (take_mark(',')) continue;
      if (take_mark(closer)) return;
      expected(fmt::format("',' or '{}'", closer));
    }
  }

  void read_members(JsonNode::Object& members, int depth) {
    read_items('}', depth, [&] {
      if (!rest_.starts_with('"')) expected("a key in quotes");
      JsonNode& value = members.emplace_back(read_string(), JsonNode()).second;
      if (!take_mark(':')) expected("':'");
      read_value(value, depth + 1);
    });
    std::vector<std::string_view> keys;
    keys.reserve(members.size());
    for (const auto& [key, value] : members) keys.emplace_back(key);
    std::ranges::sort(keys);
    if (const auto twice = std::ranges::adjacent_find(keys); twice != keys.end())
      fail(fmt::format("the key '{}' is given twice", twice->substr(0, kLongestQuote)));
  }

  std::string read_string() {
    size_t end = 1;
    while (end < rest_.size() && is_plain_ascii(rest_[end])) ++end;
    const size_t plain_end = end;
    while (end < rest_.size() && rest_[end] != '"') end += rest_[end] == '\\' ? 2 : 1;
    if (end >= rest_.size()) fail("it is cut off inside a string");
    const std::string_view quoted = rest_.substr(0, end + 1);
    std::string text = end == plain_end ? std::string(quoted.substr(1, end - 1)) : unescaped(quoted);
    rest_.remove_prefix(quoted.size());
    return text;
  }

  std::string unescaped(std::string_view quoted) const {
    const nlohmann::json json = nlohmann::json::parse(quoted, nullptr, /*allow_exceptions=*/false);
    if (!json.is_string()) expected("text in UTF-8, with no line break or unknown escape,");
    return json.get<std::string>();
  }

  // Infinity and NaN are read too, so that the key which holds one can be named.
  void read_number(JsonNode& node) {
    const char* const first = rest_.data();
    double real = 0;
    const auto [end, error] = std::from_chars(first, first + rest_.size(), real);
    if (error != std::errc()) expected(end == first ? "a value" : "a number of ordinary size");
    int64_t integer = 0;
    if (std::from_chars(first, end, integer) == std::from_chars_result{end, std::errc()}) {
      node.value = integer;
    } else {
      node.value = real;
    }
    rest_.remove_prefix(end - first);
  }

  void read_value(JsonNode& node, int depth) {
    if (take_mark('[')) {
      auto& items = node.value.emplace<JsonNode::List>();
      read_items(']', depth, [&] { read_value(items.emplace_back(), depth + 1); });
    } else if (take("{")) {
      read_members(node.value.emplace<JsonNode::Object>(), depth);
    } else if (rest_.starts_with('"')) {
      node.value = read_string();
    } else if (take("true")) {
      node.value = true;
    } else if (take("false")) {
      node.value = false;
    } else if (!take("null")) {
      read_number(node);
    }
  }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace

// Told without building the tree, which is twenty times as large: each value but the first follows a mark.
bool has_too_many_values(std::string_view text) {
  const auto is_mark = [](char c) { return c == ',' || c == '[' || c == '{'; };
  return std::ssize(text) >= kMostResultValues && std::ranges::count_if(text, is_mark) >= kMostResultValues;
}

JsonNode parse_json_tree(std::string_view text) { return TreeParser(text).document(); }

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace moecheck
