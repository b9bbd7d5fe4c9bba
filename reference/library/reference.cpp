// The public library: a thin translation to the internal types, which are free to change.
#include "moecheck/reference.h"

#include <algorithm>
#include <array>
#include <limits>

#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/ops/ops.h"
#include "reference/ops/request.h"

namespace moecheck {
namespace {

// In the order of reference::DType.
constexpr std::array<DType, 7> kPublicTypes{DType::U8,  DType::I8,   DType::I32, DType::I64,
                                            DType::F16, DType::BF16, DType::F32};

DType internal_type(reference::DType dtype) { return kPublicTypes.at(static_cast<size_t>(dtype)); }

Tensor internal_tensor(const reference::View& view) {
  const DType dtype = internal_type(view.dtype);
  const int64_t bytes = element_count(view.shape) * static_cast<int64_t>(byte_width(dtype));
  if (view.data == nullptr && bytes > 0) refuse("a tensor of shape {} has no data", to_string(view.shape));
  return Tensor::view(DType::U8, {bytes}, view.data, nullptr).reinterpreted(dtype, view.shape);
}

reference::Tensor public_tensor(const Tensor& tensor) {
  const auto dtype =
      static_cast<reference::DType>(std::ranges::find(kPublicTypes, tensor.dtype()) - kPublicTypes.begin());
  return {dtype, tensor.shape(), {tensor.bytes().begin(), tensor.bytes().end()}};
}

Params internal_params(const reference::Params& given) {
  Params params;
  for (const auto& [key, value] : given) params.set(key, value);
  return params;
}

// The caller's modes are the reference's too, and a program linked with -ffast-math flushes from its start.
void check_floating_point_modes() {
  volatile float tiny = std::numeric_limits<float>::denorm_min();
  if (tiny + tiny == 0) refuse("this thread flushes subnormals to zero; link without -ffast-math and -Ofast");
  if (1 + tiny != 1 || 1 - tiny != 1) refuse("this thread does not round to nearest; call fesetround first");
}

template <typename Body>
auto with_public_errors(Body body) {
  try {
    check_floating_point_modes();
    return body();
  } catch (const InputError& error) {
    throw reference::Error(error.what());
  }
}

reference::Outputs run_public(const std::string& op, const reference::Inputs& inputs,
                              const reference::Params& given, const reference::Params& profile) {
  return with_public_errors([&] {
    TensorMap tensors;
    for (const auto& [name, view] : inputs) tensors[name] = internal_tensor(view);
    Params params = internal_params(given);
    params.set("op", op);
    reference::Outputs outputs;
    for (const auto& [name, tensor] : run_request(params, tensors, internal_params(profile))) {
      outputs[name] = public_tensor(tensor);
    }
    return outputs;
  });
}

}  // namespace

reference::Outputs reference::moe_layer(const Inputs& tensors, const Params& params, const Params& profile) {
  return run_public("moe_layer", tensors, params, profile);
}

reference::Outputs reference::route(const Inputs& tensors, const Params& params, const Params& profile) {
  return run_public("route", tensors, params, profile);
}

reference::Outputs reference::quantize(const Inputs& tensors, const Params& params, const Params& profile) {
  return run_public("quantize", tensors, params, profile);
}

reference::Outputs reference::gemm(const Inputs& tensors, const Params& params, const Params& profile) {
  return run_public("gemm", tensors, params, profile);
}

reference::Outputs reference::activation(const Inputs& tensors, const Params& params, const Params& profile) {
  return run_public("activation", tensors, params, profile);
}

reference::Outputs reference::layout(const Inputs& tensors, const Params& params) {
  return run_public("layout", tensors, params, {});
}

reference::Outputs reference::experts(const Inputs& tensors, const Params& params, const Params& profile) {
  return run_public("experts", tensors, params, profile);
}

reference::Outputs reference::align(const Inputs& tensors, const Params& params) {
  return run_public("align", tensors, params, {});
}

reference::Outputs reference::activation_quantize(const Inputs& tensors, const Params& params,
                                                  const Params& profile) {
  return run_public("activation_quantize", tensors, params, profile);
}

reference::Outputs reference::combine(const Inputs& tensors, const Params& params, const Params& profile) {
  return run_public("combine", tensors, params, profile);
}

reference::Tensor reference::from_floats(DType dtype, const std::vector<int64_t>& shape,
                                         const std::vector<float>& values) {
  return with_public_errors([&] {
    if (element_count(shape) != std::ssize(values))
      refuse("{} values do not fill the shape {}", values.size(), to_string(shape));
    return public_tensor(encode_all(float_format(internal_type(dtype)), shape, values));
  });
}

std::vector<float> reference::to_floats(const View& tensor) {
  return with_public_errors([&] { return moecheck::to_floats(internal_tensor(tensor)); });
}

}  // namespace moecheck
