#include "harness/backend/worker/abi_values.h"

#include <fmt/core.h>

#include "harness/backend/worker/refusal.h"

namespace moecheck {
namespace {

void put_answer(void* context, const moecheck_param* param) {
  if (param == nullptr || param->key == nullptr) return;
  Params& values = *static_cast<Params*>(context);
  switch (param->type) {
    case MOECHECK_BOOL:
      return values.set(param->key, param->integer != 0);
    case MOECHECK_INT:
      return values.set(param->key, param->integer);
    case MOECHECK_REAL:
      return values.set(param->key, param->real);
    case MOECHECK_TEXT:
      return values.set(param->key, std::string(param->text != nullptr ? param->text : ""));
    default:
      return;  // a type from a later version
  }
}

moecheck_param abi_param(const std::string& key, const Params::Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return {key.c_str(), MOECHECK_BOOL, *flag ? 1 : 0};
  if (const auto* integer = std::get_if<int64_t>(&value)) return {key.c_str(), MOECHECK_INT, *integer};
  if (const auto* real = std::get_if<double>(&value)) return {key.c_str(), MOECHECK_REAL, 0, *real};
  return {key.c_str(), MOECHECK_TEXT, 0, 0, std::get<std::string>(value).c_str()};
}

DLDataTypeCode type_code(DType dtype) {
  switch (dtype) {
    case DType::I8:
    case DType::I16:
    case DType::I32:
    case DType::I64:
      return kDLInt;
    case DType::F16:
    case DType::F32:
    case DType::F64:
      return kDLFloat;
    case DType::BF16:
      return kDLBfloat;
    default:
      return kDLUInt;
  }
}

}  // namespace

Answers::Answers() : reply_{sizeof(moecheck_reply), &values_, put_answer} {}

void Answers::check(moecheck_status status, std::string_view function) const {
  if (status == MOECHECK_OK) return;
  const auto found = values_.entries().find("message");
  const std::string message = found != values_.entries().end() ? to_string(found->second) : "no reason given";
  if (status == MOECHECK_UNSUPPORTED) throw Refusal(ReplyStatus::Unsupported, message);
  throw Refusal(ReplyStatus::ReturnedError, fmt::format("{}() returned an error: {}", function, message));
}

moecheck_tensor abi_tensor(const Region& region, void* data, DLDevice device) {
  const DType dtype = region.type.dtype;
  // The ABI promises pointers even where a scalar leaves them nothing to point to.
  static int64_t no_axes = 1;
  const auto axes = [](const Shape& shape) {
    return shape.empty() ? &no_axes : const_cast<int64_t*>(shape.data());
  };
  return {region.name.c_str(),
          {.data = data,
           .device = device,
           .ndim = static_cast<int>(region.type.shape.size()),
           .dtype = {static_cast<uint8_t>(type_code(dtype)), static_cast<uint8_t>(8 * byte_width(dtype)), 1},
           .shape = axes(region.type.shape),
           .strides = axes(region.strides),
           .byte_offset = 0}};
}

AbiCall::AbiCall(const Request& request, const Params& params, std::vector<moecheck_tensor> inputs,
                 std::vector<moecheck_tensor> outputs, void* stream)
    : tactic_(request.options.text("tactic", "")), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
  for (const auto& [key, value] : params.entries()) params_.push_back(abi_param(key, value));
  call_ = {.size = sizeof(moecheck_call),
           .params = params_.data(),
           .param_count = params_.size(),
           .inputs = inputs_.data(),
           .input_count = inputs_.size(),
           .outputs = outputs_.data(),
           .output_count = outputs_.size(),
           .tactic = tactic_.c_str(),
           .stream = stream};
}

void AbiCall::set_workspace(void* memory, size_t bytes) {
  call_.workspace = memory;
  call_.workspace_size = bytes;
}

}  // namespace moecheck
