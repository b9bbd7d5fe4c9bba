#include "reference/exchange/received_call.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

Shape leading_axes(const TensorMap& tensors, std::string_view name, size_t count) {
  const Shape& shape = require_tensor(tensors, name).shape();
  if (shape.size() != count + 1)
    refuse("'{}' must have {} axes, not the shape {}", name, count + 1, to_string(shape));
  return {shape.begin(), shape.end() - 1};
}

// The expert of each row, or -1.
std::vector<int64_t> read_row_experts(const TensorMap& tensors, const Shape& axes, RowForm form) {
  const bool masked = form == RowForm::Masked;
  const char* name = masked ? "counts" : "row_experts";
  std::vector<int64_t> given = to_integers(require_tensor(tensors, name));
  if (std::ssize(given) != axes.front())
    refuse("'{}' must have {} entries, not {}", name, axes.front(), given.size());
  if (!masked) return given;
  std::vector<int64_t> experts(element_count(axes), -1);
  for (int64_t expert = 0; expert < axes.front(); ++expert) {
    if (given[expert] < 0 || given[expert] > axes.back())
      refuse("counts must be from 0 to {}, and that of expert {} is {}", axes.back(), expert, given[expert]);
    std::fill_n(experts.begin() + expert * axes.back(), given[expert], expert);
  }
  return experts;
}

// Each real row becomes a token with one route.
RowGrouping read_groups(TensorMap& tensors, std::string_view data, RowForm form, CallPart part) {
  RowGrouping grouping{leading_axes(tensors, data, form == RowForm::Masked ? 2 : 1)};
  const std::vector<int64_t> experts = part == CallPart::Data
                                           ? read_row_experts(tensors, grouping.axes, form)
                                           : std::vector<int64_t>(element_count(grouping.axes));
  std::vector<int32_t> ids;
  for (int64_t row = 0; row < std::ssize(experts); ++row) {
    if (experts[row] < 0) continue;
    grouping.rows.push_back(row);
    ids.push_back(static_cast<int32_t>(experts[row]));
  }
  tensors["topk_ids"] = Tensor::from_values(DType::I32, {std::ssize(ids), 1}, ids);
  return grouping;
}

Tensor rows_at(std::span<const int64_t> rows, const Tensor& grouped, CallPart part) {
  return part == CallPart::Data ? collect_rows(rows, grouped)
                                : Tensor::uninitialized(grouped.dtype(), {std::ssize(rows), grouped.dim(-1)});
}

void receive_terms(TensorMap& tensors, CallPart part) {
  const Tensor route_rows = require_tensor(tensors, "route_rows");
  const Tensor y = require_tensor(tensors, "y");
  Shape shape = route_rows.shape();
  shape.push_back(y.dim(-1));
  const std::vector<int64_t> rows =
      part == CallPart::Data ? to_integers(route_rows) : count_up(route_rows.size());
  tensors["y"] = rows_at(rows, y, part).reshaped(shape);
  tensors.erase("route_rows");
}

// The problem has an x of the right shape, which the codes then fill.
void receive_codes(ReceivedCall& call, const TensorMap& codes) {
  const LayerSpec& spec = layer_spec(call.problem);
  Tensor& x = call.problem.inputs.at("x");
  TensorMap plain = unpacked_tensors(call.problem, call.grouping, codes, quantized_x_types(spec, x.dim(0)));
  plain.emplace("x_q_scale2", call.problem.find("x_scale"));
  call.quantized_x = read_matrix(plain, "x_q", spec.scheme.activations, spec.hidden);
  x = encode_all(*spec.scheme.dtype, x.shape(), to_floats(dequantize(*call.quantized_x)));
}

}  // namespace

ReceivedCall receive_call(Params params, TensorMap tensors, CallPart part) {
  const std::string op = params.text("op", "moe_layer");
  const RowForm form = packing_from_params(params).rows;
  const bool quantized = tensors.contains("x_q");
  ReceivedCall call;
  if (tensors.contains("route_rows")) {
    receive_terms(tensors, part);
  } else if (form != RowForm::Tokens && (op == kExpertsOp || tensors.contains("counts"))) {
    const char* data = quantized ? "x_q" : op == kExpertsOp ? "x" : "z";
    if (!params.has("experts")) params.set("experts", require_tensor(tensors, "counts").size());
    call.grouping = read_groups(tensors, data, form, part);
    if (!quantized) tensors[data] = rows_at(call.grouping.rows, tensors.at(data), part);
  }
  tensors.erase("counts");
  tensors.erase("row_experts");

  if (op == kExpertsOp) {
    if (form == RowForm::Tokens) refuse("the op experts needs the parameter rows: masked or contiguous");
    params.merge({{"op", kOpNames.name(Op::MoeLayer)}, {"unsummed", true}});
    const Shape routes = tensors.at("topk_ids").shape();
    tensors["topk_weights"] = f32_tensor(routes, std::vector(routes.front(), 1.0F));
  }
  TensorMap codes;
  if (quantized) {
    for (const char* name : {"x_q", "x_q_scale", "x_q_scale2"}) codes.insert(tensors.extract(name));
    const Scheme scheme = scheme_from_params(params);
    const int64_t rows =
        op == kExpertsOp ? std::ssize(call.grouping.rows) : leading_axes(codes, "x_q", 1).front();
    const int64_t width = codes.at("x_q").dim(-1) * (scheme.activations.element->packed() ? 2 : 1);
    tensors["x"] = Tensor::uninitialized(scheme.dtype->storage, {rows, width});
    params.set("quantized_x", true);
  }
  call.problem = outline_problem(params, tensors);
  if (quantized && part == CallPart::Data) receive_codes(call, codes);
  return call;
}

}  // namespace moecheck
