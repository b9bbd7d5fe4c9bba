#include "harness/backend/protocol/messages.h"

#include <rapidjson/document.h>
#include <rapidjson/error/en.h>
#include <rapidjson/writer.h>

#include <algorithm>
#include <cmath>

#include "json/reader.h"

// A result takes a hundred messages, so these go through RapidJSON alone, which is several times as fast as
// the tree that files are read into.
namespace moecheck {
namespace {

using Node = rapidjson::Value;

class MessageWriter {
 public:
  MessageWriter() { writer_.StartObject(); }

  template <typename T>
  MessageWriter& add(std::string_view key, const T& value) {
    put(key);
    put(value);
    return *this;
  }

  std::string finish() {
    writer_.EndObject();
    return {text_.GetString(), text_.GetSize()};
  }

 private:
  void put(bool flag) { writer_.Bool(flag); }
  void put(int64_t integer) { writer_.Int64(integer); }

  void put(double real) {
    if (std::isfinite(real)) {
      writer_.Double(real);
      return;
    }
    writer_.StartObject();
    add(kFloatKey, to_string(Params::Value(real)));
    writer_.EndObject();
  }

  void put(std::string_view text) {
    if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) {
      writer_.String(text.empty() ? "" : &text.front(), text.size());
      return;
    }
    // RapidJSON would pass on bytes that are not UTF-8.
    const std::string quoted = to_json_text(Json(text));
    writer_.RawValue(quoted.data(), quoted.size(), rapidjson::kStringType);
  }

  void put(const Params& params) {
    writer_.StartObject();
    for (const auto& entry : params.entries())
      std::visit([&](const auto& value) { add(entry.first, value); }, entry.second);
    writer_.EndObject();
  }

  void put(const Region& region) {
    writer_.StartObject();
    add("name", region.name).add("dtype", to_string(region.type.dtype));
    add("shape", region.type.shape).add("strides", region.strides);
    add("offset", region.offset).add("bytes", region.bytes).add("guard", region.guard);
    writer_.EndObject();
  }

  template <typename T>
  void put(const std::vector<T>& list) {
    writer_.StartArray();
    for (const T& item : list) put(item);
    writer_.EndArray();
  }

  rapidjson::StringBuffer text_;
  rapidjson::Writer<rapidjson::StringBuffer> writer_{text_};
};

const Node& checked(const Node& node, bool is_right, std::string_view wanted) {
  if (!is_right) refuse("a message has something else where {} belongs", wanted);
  return node;
}

const Node& field(const Node& object, std::string_view key) {
  for (const auto& entry : checked(object, object.IsObject(), "an object").GetObject()) {
    if (key == std::string_view(entry.name.GetString(), entry.name.GetStringLength())) return entry.value;
  }
  refuse("a message lacks '{}'", key);
}

int64_t decode_integer(const Node& node) { return checked(node, node.IsInt64(), "an integer").GetInt64(); }

std::string decode_text(const Node& node) {
  return {checked(node, node.IsString(), "text").GetString(), node.GetStringLength()};
}

double decode_real(const Node& node) {
  if (!node.IsObject()) return checked(node, node.IsNumber(), "a number").GetDouble();
  const std::string name = decode_text(field(node, kFloatKey));
  checked(node, name.ends_with("inf") || name.ends_with("nan"), "a number");
  return std::strtod(name.c_str(), nullptr);
}

Params::Value decode_value(const Node& node) {
  if (node.IsBool()) return node.GetBool();
  if (node.IsInt64()) return node.GetInt64();
  if (node.IsString()) return decode_text(node);
  return decode_real(node);
}

Params decode_params(const Node& node) {
  Params params;
  for (const auto& entry : checked(node, node.IsObject(), "an object").GetObject())
    params.set(decode_text(entry.name), decode_value(entry.value));
  return params;
}

template <typename Item>
std::vector<Item> decode_list(const Node& node, Item (*decode_item)(const Node&)) {
  std::vector<Item> list;
  list.reserve(checked(node, node.IsArray(), "a list").Size());
  for (const Node& item : node.GetArray()) list.push_back(decode_item(item));
  return list;
}

Region decode_region(const Node& node) {
  return {.name = decode_text(field(node, "name")),
          .type = {parse_dtype(decode_text(field(node, "dtype"))),
                   decode_list(field(node, "shape"), decode_integer)},
          .strides = decode_list(field(node, "strides"), decode_integer),
          .offset = decode_integer(field(node, "offset")),
          .bytes = decode_integer(field(node, "bytes")),
          .guard = decode_integer(field(node, "guard"))};
}

rapidjson::Document parse_message(std::string_view text) {
  using namespace rapidjson;
  // The parser would take a zero byte for the end of the text.
  if (text.empty() || text.find('\0') != std::string_view::npos)
    refuse("a message is empty, or holds a zero byte");
  Document message;
  // Without recursion, so that no depth can overflow the stack.
  message.Parse<kParseIterativeFlag | kParseFullPrecisionFlag | kParseValidateEncodingFlag>(&text.front(),
                                                                                            text.size());
  if (message.HasParseError())
    refuse("a message is not valid JSON: {}", GetParseError_En(message.GetParseError()));
  return message;
}

}  // namespace

std::string encode(const Request& request, int64_t id) {
  return MessageWriter()
      .add("id", id)
      .add("command", request.command)
      .add("options", request.options)
      .add("params", request.params)
      .add("weights", request.weights)
      .add("inputs", request.inputs)
      .add("outputs", request.outputs)
      .add("workspace", request.workspace)
      .finish();
}

std::string encode(const Reply& reply) {
  return MessageWriter()
      .add("id", reply.id)
      .add("status", kReplyStatusNames.name(reply.status))
      .add("fields", reply.fields)
      .add("samples", reply.samples)
      .finish();
}

Request decode_request(std::string_view text) {
  const rapidjson::Document message = parse_message(text);
  return {.id = decode_integer(field(message, "id")),
          .command = decode_text(field(message, "command")),
          .options = decode_params(field(message, "options")),
          .params = decode_params(field(message, "params")),
          .weights = decode_list(field(message, "weights"), decode_region),
          .inputs = decode_list(field(message, "inputs"), decode_region),
          .outputs = decode_list(field(message, "outputs"), decode_region),
          .workspace = decode_region(field(message, "workspace"))};
}

Reply decode_reply(std::string_view text) {
  const rapidjson::Document message = parse_message(text);
  return {.id = decode_integer(field(message, "id")),
          .status = kReplyStatusNames.parse(decode_text(field(message, "status"))),
          .fields = decode_params(field(message, "fields")),
          .samples = decode_list(field(message, "samples"), decode_real)};
}

}  // namespace moecheck
