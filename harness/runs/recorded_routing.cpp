#include "harness/runs/recorded_routing.h"

#include <algorithm>
#include <cmath>

#include "cases/files/about_file.h"
#include "cases/files/safetensors.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

template <typename To, typename From>
Tensor converted_ids(const Tensor& ids, DType dtype) {
  const std::span<const From> values = ids.values<From>();
  return Tensor::from_values(dtype, ids.shape(), std::vector<To>(values.begin(), values.end()));
}

Tensor read_ids(const StoredTensors& file) {
  const auto found = file.tensors.find("topk_ids");
  if (found == file.tensors.end()) refuse("it has no tensor 'topk_ids'");
  const TensorType& type = found->second.type;
  if (type.shape.size() != 2 || (type.dtype != DType::I32 && type.dtype != DType::I64))
    refuse("topk_ids is {}, and must be I32 or I64 [tokens, top_k]", to_string(type));
  const Tensor ids = found->second.read();
  return type.dtype == DType::I64 ? ids : converted_ids<int64_t, int32_t>(ids, DType::I64);
}

Tensor read_route_weights(const StoredTensors& file, const Shape& shape) {
  const auto found = file.tensors.find("topk_weights");
  if (found == file.tensors.end()) return {};
  const TensorType& type = found->second.type;
  if (type.shape != shape ||
      (type.dtype != DType::F32 && type.dtype != DType::BF16 && type.dtype != DType::F16))
    refuse("topk_weights is {}, and must be F32, BF16 or F16 {}", to_string(type), to_string(shape));
  const std::vector<float> values = to_floats(found->second.read());
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    refuse("topk_weights holds NaN or an infinity");
  return f32_tensor(shape, values);
}

}  // namespace

RecordedRouting::RecordedRouting(std::filesystem::path path) : path_(std::move(path)) {
  about_file(path_, [&] {
    const StoredTensors file = open_safetensors(path_);
    ids_ = read_ids(file);
    weights_ = read_route_weights(file, ids_.shape());
  });
}

Case RecordedRouting::apply_to(const CaseLine& line) const {
  const std::string text = to_string(line);
  if (line.op != Op::MoeLayer || line.rows != RowForm::Tokens || line.route != RouteFrom::Given ||
      is_lattice(line.data) || line.nan_rows > 0)
    refuse("--routing needs a layer with route=given, no lattice and no nan_rows, which '{}' is not", text);
  if (ids_.dim(1) != line.top_k() || tokens() < line.tokens) {
    refuse("{} routes {} tokens to {} experts each, and '{}' has {} tokens and top_k={}", path_.string(),
           tokens(), ids_.dim(1), text, line.tokens, line.top_k());
  }
  const Tensor ids = ids_.slice(0, line.tokens);
  for (const int64_t id : ids.values<int64_t>()) {
    if (id < -1 || id >= line.routable_experts())
      refuse("{} names expert {}, and '{}' has {} experts", path_.string(), id, text,
             line.routable_experts());
  }
  Case test = generate(line);
  test.line = fmt::format("{}, routed by {}", text, path_.string());
  test.problem.inputs.at("topk_ids") =
      line.int64_ids ? ids : converted_ids<int32_t, int64_t>(ids, DType::I32);
  if (weights_) test.problem.inputs.at("topk_weights") = weights_.slice(0, line.tokens);
  return test;
}

}  // namespace moecheck
