#include "harness/backend/protocol/messages.h"

#include <cmath>

#include "json/reader.h"

namespace moecheck {
namespace {

Json encode_params(const Params& params) {
  Json json = Json::object();
  for (const auto& [key, value] : params.entries()) {
    json[key] = std::visit([](const auto& held) { return Json(held); }, value);
    if (const auto* real = std::get_if<double>(&value); real != nullptr && !std::isfinite(*real))
      json[key] = {{kFloatKey, to_string(value)}};
  }
  return json;
}

int64_t decode_integer(const Json& json) { return json.get_ref<const int64_t&>(); }

Params::Value decode_value(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return decode_integer(json);
  if (json.is_number()) return json.get<double>();
  return json.get<std::string>();
}

Params decode_params(const Json& json) {
  Params params;
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) params.set(key, decode_value(value));
  return params;
}

Json encode_region(const Region& region) {
  return {{"name", region.name},        {"dtype", to_string(region.type.dtype)},
          {"shape", region.type.shape}, {"strides", region.strides},
          {"offset", region.offset},    {"bytes", region.bytes},
          {"guard", region.guard}};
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

template <typename Read>
auto decode(std::string_view text, Read read) {
  try {
    return read(parse_json(text, "", {.takes_zeros = true}));
  } catch (const Json::exception& error) {
    refuse("{:.200}", error.what());
  }
}

}  // namespace

std::string encode(const Request& request) {
  return to_json_text({{"id", request.id},
                       {"command", request.command},
                       {"options", encode_params(request.options)},
                       {"params", encode_params(request.params)},
                       {"weights", encode_regions(request.weights)},
                       {"inputs", encode_regions(request.inputs)},
                       {"outputs", encode_regions(request.outputs)},
                       {"workspace", encode_region(request.workspace)}});
}

std::string encode(const Reply& reply) {
  return to_json_text({{"id", reply.id},
                       {"status", kReplyStatusNames.name(reply.status)},
                       {"fields", encode_params(reply.fields)},
                       {"samples", reply.samples}});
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
