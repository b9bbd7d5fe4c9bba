#include "harness/backend/protocol/messages.h"

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <algorithm>
#include <cmath>

#include "harness/backend/protocol/message_tree.h"
#include "json/reader.h"

namespace moecheck {
namespace {

using Node = MessageNode;

// Several times as fast as building the tree that files are written from.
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

int64_t decode_integer(const Node& node) { return node.as<int64_t>(); }
std::string decode_text(const Node& node) { return std::string(node.as<std::string_view>()); }

double decode_real(const Node& node) {
  if (const auto* integer = std::get_if<int64_t>(&node.value)) return static_cast<double>(*integer);
  if (const auto* real = std::get_if<double>(&node.value)) return *real;
  const std::string name = decode_text(node[kFloatKey]);
  if (!name.ends_with("inf") && !name.ends_with("nan")) node.refuse_type();
  return std::strtod(name.c_str(), nullptr);
}

Params::Value decode_value(const Node& node) {
  if (const auto* flag = std::get_if<bool>(&node.value)) return *flag;
  if (const auto* integer = std::get_if<int64_t>(&node.value)) return *integer;
  if (const auto* text = std::get_if<std::string_view>(&node.value)) return std::string(*text);
  return decode_real(node);
}

Params decode_params(const Node& node) {
  Params params;
  node.for_each(Node::Container::Object,
                [&](const Node& member) { params.set(member.key, decode_value(member)); });
  return params;
}

template <typename Item>
std::vector<Item> decode_list(const Node& node, Item (*decode_item)(const Node&)) {
  std::vector<Item> list;
  node.for_each(Node::Container::List, [&](const Node& item) { list.push_back(decode_item(item)); });
  return list;
}

Region decode_region(const Node& node) {
  return {.name = decode_text(node["name"]),
          .type = {parse_dtype(decode_text(node["dtype"])), decode_list(node["shape"], decode_integer)},
          .strides = decode_list(node["strides"], decode_integer),
          .offset = decode_integer(node["offset"]),
          .bytes = decode_integer(node["bytes"]),
          .guard = decode_integer(node["guard"])};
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
  const MessageTree message(text);
  return {.id = decode_integer(message["id"]),
          .command = decode_text(message["command"]),
          .options = decode_params(message["options"]),
          .params = decode_params(message["params"]),
          .weights = decode_list(message["weights"], decode_region),
          .inputs = decode_list(message["inputs"], decode_region),
          .outputs = decode_list(message["outputs"], decode_region),
          .workspace = decode_region(message["workspace"])};
}

Reply decode_reply(std::string_view text) {
  const MessageTree message(text);
  return {.id = decode_integer(message["id"]),
          .status = kReplyStatusNames.parse(decode_text(message["status"])),
          .fields = decode_params(message["fields"]),
          .samples = decode_list(message["samples"], decode_real)};
}

}  // namespace moecheck
