// Json to and from text, through nlohmann/json.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <istream>
#include <limits>
#include <unordered_map>

#include "cases/files/about_file.h"
#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "cases/files/text_encoding.h"

namespace moecheck {
namespace {

// transformers writes numbers that JSON lacks as {"__float__": NAME}; Python writes the bare NAME.
constexpr std::string_view kFloatKey = "__float__";
struct SpecialFloat {
  std::string_view name;
  double value;
};
constexpr std::array<SpecialFloat, 3> kSpecialFloats{{{"Infinity", std::numeric_limits<double>::infinity()},
                                                      {"-Infinity", -std::numeric_limits<double>::infinity()},
                                                      {"NaN", std::numeric_limits<double>::quiet_NaN()}}};

std::string wrapped(const SpecialFloat& special) {
  return fmt::format(R"({{"{}":"{}"}})", kFloatKey, special.name);
}

size_t string_length(std::string_view text) {
  size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

// 0 if no comment starts here. One that never ends is left for the parser to refuse.
size_t comment_length(std::string_view text) {
  if (text.starts_with("//") || text.starts_with('#')) return std::min(text.find('\n'), text.size());
  if (!text.starts_with("/*")) return 0;
  return std::min(text.find("*/", 2), text.size() - 2) + 2;
}

// The same document in strict JSON, with everything on the line where it was.
std::string to_strict(std::string_view text) {
  std::string strict;
  size_t last_token = std::string::npos;
  bool comma_follows_value = false;
  while (!text.empty()) {
    if (const size_t comment = comment_length(text)) {
      if (text.starts_with("/*") && !text.substr(2, comment - 2).ends_with("*/")) return strict.append(text);
      strict.append(std::ranges::count(text.substr(0, comment), '\n'), '\n').append(" ");
      text.remove_prefix(comment);
      continue;
    }
    const char first = text.front();
    const char previous = last_token == std::string::npos ? '[' : strict[last_token];
    if ((first == '}' || first == ']') && previous == ',' && comma_follows_value) strict[last_token] = ' ';
    if (first == ',') comma_follows_value = previous != '[' && previous != '{';
    const auto* special = std::ranges::find_if(
        kSpecialFloats, [&](const SpecialFloat& row) { return text.starts_with(row.name); });
    size_t length = first == '"' ? string_length(text) : 1;
    if (special != kSpecialFloats.end()) {
      length = special->name.size();
      strict += wrapped(*special);
    } else {
      strict += text.substr(0, length);
    }
    if (first != ' ' && first != '\t' && first != '\n') last_token = strict.size() - 1;
    text.remove_prefix(length);
  }
  return strict;
}

// The text as a stream that can tell how far the parser has come.
class TextBuffer : public std::streambuf {
 public:
  explicit TextBuffer(std::string_view text) {
    char* begin = const_cast<char*>(text.data());
    setg(begin, begin, begin + text.size());
  }
  bool ran_out() const { return ran_out_; }
  int64_t line() const { return 1 + std::count(eback(), gptr() == eback() ? gptr() : gptr() - 1, '\n'); }

 private:
  int_type underflow() override {
    ran_out_ = true;
    return traits_type::eof();
  }

  bool ran_out_ = false;
};

// Receives the events of nlohmann's SAX parser.
class TreeBuilder {
 public:
  explicit TreeBuilder(bool lenient) : lenient_(lenient) {}

  bool null() { return add({}); }
  bool boolean(bool value) { return add({value}); }
  bool number_integer(int64_t value) { return add({value}); }
  bool number_unsigned(uint64_t value) {
    return add(value <= INT64_MAX ? Json{static_cast<int64_t>(value)} : Json{static_cast<double>(value)});
  }
  bool number_float(double value, const std::string& /*text*/) { return add({value}); }
  bool string(std::string& value) { return add({take_text(value)}); }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open({Json::Object()}); }
  bool start_array(size_t /*size*/) { return open({Json::Array()}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(std::string& name) {
    open_.back().key = take_text(name);
    return true;
  }
  static bool parse_error(size_t /*position*/, const std::string& /*token*/, const std::exception& error) {
    std::string_view cause = error.what();
    const size_t dash = cause.find(" - ");
    cause.remove_prefix(dash != std::string_view::npos ? dash + 3 : cause.find(']') + 2);
    refuse("this is not valid JSON: {}", printable(cause));
  }

  Json take() { return std::move(root_); }

 private:
  struct Container {
    Json json;
    std::string key;  // of the member being read
    std::unordered_map<std::string, size_t> positions;
  };

  // A zero would cut short every message and every file name that it reaches.
  std::string take_text(std::string& text) const {
    if (lenient_ && text.find('\0') != std::string::npos) refuse("'{}' holds \\u0000", printable(text));
    return std::move(text);
  }

  bool open(Json container) {
    if (open_.size() == kDeepestJson) refuse("it is nested deeper than the limit, {} levels", kDeepestJson);
    open_.push_back({std::move(container)});
    return true;
  }

  bool close() {
    Json json = std::move(open_.back().json);
    const bool one_member = open_.back().positions.size() == 1;
    open_.pop_back();
    if (const auto* name = json[kFloatKey].as<std::string>(); lenient_ && one_member && name != nullptr) {
      for (const SpecialFloat& special : kSpecialFloats) {
        if (*name == special.name) return add({special.value});
      }
    }
    return add(std::move(json));
  }

  bool add(Json json) {
    if (++values_ > kMostJsonValues) refuse("it holds more than the limit of {} values", kMostJsonValues);
    if (open_.empty()) {
      root_ = std::move(json);
    } else if (auto* items = std::get_if<Json::Array>(&open_.back().json.value)) {
      items->push_back(std::move(json));
    } else {
      add_member(open_.back(), std::move(json));
    }
    return true;
  }

  void add_member(Container& container, Json json) const {
    auto& members = std::get<Json::Object>(container.json.value);
    const auto [entry, is_new] = container.positions.try_emplace(container.key, members.size());
    if (is_new) {
      members.push_back({std::move(container.key), std::move(json)});
      return;
    }
    Json& earlier = members[entry->second].value;
    if (lenient_ && to_json_text(earlier) != to_json_text(json)) {
      refuse("the key '{}' is given twice, as {} and as {}; keep one", printable(container.key),
             printable(to_json_text(earlier), 40), printable(to_json_text(json), 40));
    }
    earlier = std::move(json);
  }

  bool lenient_;
  size_t values_ = 0;
  std::vector<Container> open_;
  Json root_;
};

Json parse(std::string_view text, std::string_view source, bool lenient) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) refuse("{}: it is empty", source);
  // nlohmann/json would take a zero byte for the end of the text, and skip a byte order mark.
  if (text.find('\0') != std::string_view::npos) refuse("{}: it holds zero bytes, so it is not JSON", source);
  if (text.starts_with("\xEF\xBB\xBF")) refuse("{}: it starts with a stray byte order mark", source);
  if (text[first] == '<') refuse("{}: it is a web page, not JSON; download the raw file", source);
  TextBuffer buffer(text);
  std::istream stream(&buffer);
  TreeBuilder builder(lenient);
  try {
    nlohmann::json::sax_parse(stream, &builder);
  } catch (const InputError& error) {
    refuse("{}, line {}: {}{}", source, buffer.line(),
           buffer.ran_out() ? "it is cut off, or lacks a closing bracket or quote, so " : "", error.what());
  }
  return builder.take();
}

template <typename Scalar>
std::string dump(const Scalar& scalar) {
  return nlohmann::json(scalar).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// `margin` starts each line; it is empty for one line.
void append_json(const Json& json, const std::string& margin, std::string& text) {
  if (const auto* items = json.as<Json::Array>()) {
    text += '[';
    for (const Json& item : *items) {
      if (&item != items->data()) text += ',';
      append_json(item, margin, text);
    }
    text += ']';
  } else if (const auto* members = json.as<Json::Object>()) {
    const std::string inner = margin.empty() ? "" : margin + "  ";
    text += '{';
    for (const JsonMember& member : *members) {
      if (&member != members->data()) text += ',';
      text += inner + dump(member.key) + (margin.empty() ? ":" : ": ");
      append_json(member.value, inner, text);
    }
    text += (members->empty() ? "" : margin) + '}';
  } else if (const auto* real = json.as<double>()) {
    const size_t special = std::isnan(*real) ? 2 : static_cast<size_t>(*real < 0);
    text += std::isfinite(*real) ? dump(*real) : wrapped(kSpecialFloats[special]);
  } else if (const auto* integer = json.as<int64_t>()) {
    text += std::to_string(*integer);
  } else if (const auto* string = json.as<std::string>()) {
    text += dump(*string);
  } else {
    text += json.is_null() ? "null" : dump(*json.as<bool>());
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  return parse(to_strict(about_file(source, [&] { return normalize_text(text); })), source, true);
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_text_file(path), path.native());
}

Json parse_strict_json(std::string_view text, std::string_view source) { return parse(text, source, false); }

std::string to_json_text(const Json& json, bool indented) {
  std::string text;
  append_json(json, indented ? "\n" : "", text);
  return indented ? text + "\n" : text;
}

}  // namespace moecheck
