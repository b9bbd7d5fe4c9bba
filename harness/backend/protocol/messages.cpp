#include "harness/backend/protocol/messages.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstdlib>
#include <limits>

#include "reference/core/error.h"

namespace moecheck {
namespace {

using Json = nlohmann::json;

// JSON has no infinity or NaN, so those travel as {"real": "inf"}.
Json encode_value(const Params::Value& value) {
  const auto* real = std::get_if<double>(&value);
  if (real != nullptr && !std::isfinite(*real)) return Json::object({{"real", to_string(value)}});
  return std::visit([](const auto& held) { return Json(held); }, value);
}

int64_t decode_integer(const Json& json) {
  const bool too_large = json.is_number_unsigned() &&
                         json.get<uint64_t>() > static_cast<uint64_t>(std::numeric_limits<int64_t>::max());
  if (!json.is_number_integer() || too_large) refuse("a 64-bit integer was expected");
  return json.get<int64_t>();
}

Params::Value decode_value(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return decode_integer(json);
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  return std::strtod(json.at("real").get<std::string>().c_str(), nullptr);
}

Json encode_params(const Params& params) {
  Json json = Json::object();
  for (const auto& [key, value] : params.entries()) json[key] = encode_value(value);
  return json;
}

Params decode_params(const Json& json) {
  Params params;
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) params.set(key, decode_value(value));
  return params;
}

Json encode_region(const Region& region) {
  Json json;
  json["name"] = region.name;
  json["dtype"] = to_string(region.type.dtype);
  json["shape"] = region.type.shape;
  json["strides"] = region.strides;
  json["offset"] = region.offset;
  json["bytes"] = region.bytes;
  json["guard"] = region.guard;
  return json;
}

Region decode_region(const Json& json) {
  return {.name = json.at("name").get<std::string>(),
          .type = {parse_dtype(json.at("dtype").get<std::string>()), json.at("shape").get<Shape>()},
          .strides = json.at("strides").get<Shape>(),
          .offset = decode_integer(json.at("offset")),
          .bytes = decode_integer(json.at("bytes")),
          .guard = decode_integer(json.at("guard"))};
}

Json encode_regions(const std::vector<Region>& regions) {
  Json json = Json::array();
  for (const Region& region : regions) json.push_back(encode_region(region));
  return json;
}

std::vector<Region> decode_regions(const Json& json) {
  std::vector<Region> regions;
  for (const Json& region : json) regions.push_back(decode_region(region));
  return regions;
}

// A backend's text need not be valid UTF-8.
std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

template <typename Read>
auto decode(std::string_view text, Read read) {
  try {
    return read(Json::parse(text));
  } catch (const Json::exception& error) {
    refuse("{:.200}", error.what());
  }
}

}  // namespace

std::string encode(const Request& request) {
  Json json;
  json["id"] = request.id;
  json["command"] = request.command;
  json["options"] = encode_params(request.options);
  json["params"] = encode_params(request.params);
  json["weights"] = encode_regions(request.weights);
  json["inputs"] = encode_regions(request.inputs);
  json["outputs"] = encode_regions(request.outputs);
  json["workspace"] = encode_region(request.workspace);
  return dump(json);
}

std::string encode(const Reply& reply) {
  Json json;
  json["id"] = reply.id;
  json["status"] = kReplyStatusNames.name(reply.status);
  json["fields"] = encode_params(reply.fields);
  json["samples"] = reply.samples;
  return dump(json);
}

Request decode_request(std::string_view text) {
  return decode(text, [](const Json& json) {
    return Request{.id = decode_integer(json.at("id")),
                   .command = json.at("command").get<std::string>(),
                   .options = decode_params(json.at("options")),
                   .params = decode_params(json.at("params")),
                   .weights = decode_regions(json.at("weights")),
                   .inputs = decode_regions(json.at("inputs")),
                   .outputs = decode_regions(json.at("outputs")),
                   .workspace = decode_region(json.at("workspace"))};
  });
}

Reply decode_reply(std::string_view text) {
  return decode(text, [](const Json& json) {
    return Reply{.id = decode_integer(json.at("id")),
                 .status = kReplyStatusNames.parse(json.at("status").get<std::string>()),
                 .fields = decode_params(json.at("fields")),
                 .samples = json.at("samples").get<std::vector<double>>()};
  });
}

}  // namespace moecheck
