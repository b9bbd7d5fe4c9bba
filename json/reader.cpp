#include "json/reader.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "reference/core/file_error.h"

namespace moecheck {
namespace {

Json parse_number(std::string_view text) {
  const char* const first = std::to_address(text.begin());
  const std::from_chars_result whole{first + text.size(), std::errc()};
  if (int64_t integer = 0; std::from_chars(first, whole.ptr, integer) == whole) return integer;
  if (double real = 0; std::from_chars(first, whole.ptr, real) == whole) return real;
  refuse("'{}' is no number of ordinary size", printable(text, 40));
}

// Receives the events of RapidJSON's reader, which gives its members their names.
// NOLINTBEGIN(readability-identifier-naming,bugprone-derived-method-shadowing-base-method)
class TreeBuilder : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, TreeBuilder> {
 public:
  TreeBuilder(JsonLimits limits, bool strict) : limits_(limits), strict_(strict) {}

  bool Null() { return add({}); }
  bool Bool(bool value) { return add(value); }
  bool RawNumber(const char* text, size_t size, bool /*copy*/) { return add(parse_number({text, size})); }
  bool String(const char* text, size_t size, bool /*copy*/) { return add(checked({text, size})); }
  bool StartArray() { return open(); }
  bool StartObject() { return open(); }

  bool Key(const char* text, size_t size, bool /*copy*/) {
    open_.back().keys.emplace_back(checked({text, size}));
    return true;
  }

  bool EndArray(size_t /*size*/) { return add(close().values); }

  // The tree would search all earlier members for each key, and an index file has a hundred thousand.
  bool EndObject(size_t /*size*/) {
    Container read = close();
    Json::object_t object;
    object.reserve(read.keys.size());
    std::unordered_map<std::string_view, Json*> known;
    for (size_t i = 0; i < read.keys.size(); ++i) {
      Json*& place = known[read.keys[i]];
      if (place == nullptr) {
        place = &object.emplace_back(read.keys[i], Json()).second;
      } else if (!strict_ && to_json_text(*place) != to_json_text(read.values[i])) {
        refuse("the key '{}' is given twice, as {} and as {}; keep one", printable(read.keys[i]),
               printable(to_json_text(*place), 40), printable(to_json_text(read.values[i]), 40));
      }
      *place = std::move(read.values[i]);
    }
    const bool wraps_float =
        !strict_ && object.size() == 1 && read.keys[0] == kFloatKey && object.front().second.is_string();
    return add(wraps_float ? parse_number(*as<std::string>(object.front().second)) : Json(std::move(object)));
  }

  Json take() { return std::move(open_.front().values.front()); }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  std::string_view checked(std::string_view text) const {
    if (!limits_.takes_zeros && text.find('\0') != std::string::npos)
      refuse("'{}' holds \\u0000", printable(text));
    return text;
  }

  bool open() {
    if (open_.size() > kDeepestJson) refuse("it is nested deeper than the limit, {} levels", kDeepestJson);
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  bool add(Json json) {
    if (++values_ > limits_.values) refuse("it holds more than the limit of {} values", limits_.values);
    open_.back().values.push_back(std::move(json));
    return true;
  }

  JsonLimits limits_;
  bool strict_;
  size_t values_ = 0;
  std::vector<Container> open_{1};  // the first holds the document
};
// NOLINTEND(readability-identifier-naming,bugprone-derived-method-shadowing-base-method)

template <unsigned kFlags, typename Encoding, typename Stream>
Json read_tree(std::string_view text, std::string_view source, Stream& stream, TreeBuilder builder) {
  using namespace rapidjson;
  try {
    const ParseResult result =
        GenericReader<Encoding, UTF8<>>()
            .template Parse<kFlags | kParseValidateEncodingFlag | kParseNumbersAsStringsFlag>(stream,
                                                                                              builder);
    const bool at_end = stream.Tell() >= text.size();
    // The reader takes a zero byte for the end of the text.
    if (stream.Peek() == 0 && !at_end) refuse("it holds zero bytes, so it is not JSON");
    if (!result.IsError()) return builder.take();
    if (result.Code() == kParseErrorDocumentEmpty) refuse("it is empty");
    if (result.Code() == kParseErrorStringInvalidEncoding) refuse("its text is not UTF-8");
    if (stream.Peek() == '<') refuse("it is a web page, not JSON; download the raw file");
    if (stream.Peek() == '#') refuse("a comment starts with //, not with #");
    refuse("{}this is not valid JSON: {}",
           stream.Peek() == 0 ? "it is cut off, or lacks a closing bracket or quote, so " : "",
           GetParseError_En(result.Code()));
  } catch (const InputError& error) {
    const auto line = 1 + std::ranges::count(text.substr(0, std::max<size_t>(stream.Tell(), 1) - 1), '\n');
    throw FileError(std::string(source),
                    fmt::format("{}{}line {}: {}", source, source.empty() ? "" : ", ", line, error.what()));
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source, JsonLimits limits) {
  using namespace rapidjson;
  MemoryStream bytes(std::to_address(text.begin()), text.size());
  AutoUTFInputStream<unsigned, MemoryStream> stream(bytes);
  return read_tree<kParseCommentsFlag | kParseTrailingCommasFlag | kParseNanAndInfFlag, AutoUTF<unsigned>>(
      text, source, stream, {limits, false});
}

Json parse_strict_json(std::string_view text, std::string_view source) {
  rapidjson::MemoryStream stream(std::to_address(text.begin()), text.size());
  return read_tree<0, rapidjson::UTF8<>>(text, source, stream, {{.takes_zeros = true}, true});
}

}  // namespace moecheck
