#include "reference/exchange/kernel_form.h"

#include <algorithm>

#include "reference/core/error.h"
#include "reference/exchange/scale_layout.h"
#include "reference/formats/convert.h"
#include "reference/layer/sender.h"
#include "reference/ops/ops.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

bool is_scale(std::string_view name) { return name == "x_q_scale" || name == "scale"; }
// It has one value for each row, and so no last axis for them.
bool is_row_scale(std::string_view name) { return name.ends_with("scale2"); }

bool has_rows(const Problem& problem, std::string_view name) {
  if (is_scale(name)) return !scheme_of(problem).value().activations.per_tensor();
  if (name == "out") return op_of(problem) != Op::Combine;
  return is_row_scale(name) || name == "x" || name == "x_q" || name == "z" || name == "q" || name == "y";
}

bool has_quantized_x(const Problem& problem) {
  const LayerSpec* layer = find_layer(problem);
  return layer != nullptr && layer->quantized_x;
}

// Whether rows move, or lie among padding.
bool is_regrouped(const Problem& problem) {
  return packing_of(problem).grouped() || op_of(problem) == Op::Combine;
}

int64_t held_experts(const Problem& problem) {
  if (const auto* fused = std::get_if<ActivationQuantizeSpec>(&problem.op)) return fused->experts;
  if (const auto* combine = std::get_if<CombineSpec>(&problem.op)) return combine->experts;
  return layer_spec(problem).experts;
}

int64_t masked_capacity(const Problem& problem) {
  const int64_t tokens = std::max<int64_t>(problem.find("topk_ids").dim(0), 1);
  const LayerSpec* layer = find_layer(problem);
  return layer != nullptr ? layer->capacity.value_or(tokens) : tokens;
}

// Its axes are empty where the rows stay in their places.
RowGrouping grouping_of(const Problem& problem) {
  if (!is_regrouped(problem)) return {};
  return group_routes(packing_of(problem), problem.find("topk_ids"), held_experts(problem),
                      masked_capacity(problem));
}

Shape axes_of(const Problem& problem) {
  if (!is_regrouped(problem)) return {};
  return grouped_axes(packing_of(problem), problem.find("topk_ids").shape(), held_experts(problem),
                      masked_capacity(problem));
}

// Before the scales are laid out.
TensorType grouped_type(std::string_view name, const TensorType& plain, Shape axes) {
  if (axes.empty()) return plain;
  if (!is_row_scale(name)) axes.push_back(plain.shape.back());
  return {plain.dtype, std::move(axes)};
}

TensorTypes packed_types(const Problem& problem, TensorTypes types) {
  const Shape axes = axes_of(problem);
  for (auto& [name, type] : types) {
    if (!has_rows(problem, name)) continue;
    type = grouped_type(name, type, axes);
    if (is_scale(name)) type = laid_out_type(type, packing_of(problem).scales);
  }
  return types;
}

// Of tensors or of their types. The groups say all that these did.
template <typename Map>
void drop_routes(const Problem& problem, Map& inputs) {
  if (op_of(problem) == Op::Combine || !is_regrouped(problem)) return;
  inputs.erase("topk_ids");
  inputs.erase("topk_weights");
}

TensorMap senders_codes(const Problem& problem) {
  const Tensor x = problem.find("x");
  InputQuantizer sender = given_x_quantizer(problem, {}).value();
  if (sender.needs_tensor_amax()) sender.tensor_amax = largest_magnitude(to_floats(x));
  TensorMap codes = write_activation(sender(x), "x_q", sender.quantization);
  if (!sender.quantization.global_per_row) codes.erase("x_q_scale2");
  return codes;
}

// A count that is out of range is left for the verdict to find.
void clear_unused_blocks(const Problem& problem, TensorMap& written) {
  const int64_t used = std::max(written.at("padded_count").values<int32_t>().front(), 0);
  const auto clear = [&](const char* name, int64_t first) {
    Tensor& tensor = written.at(name) = written.at(name).clone();
    std::ranges::fill(tensor.mutable_values<int32_t>().subspan(std::min(first, tensor.size())), 0);
  };
  clear("sorted_routes", used);
  clear("block_experts", ceil_div(used, std::get<AlignSpec>(problem.op).alignment));
}

}  // namespace

std::string kernel_op_name(Op op, const Packing& packing) {
  return op == Op::MoeLayer && packing.grouped() ? kExpertsOp : kOpNames.name(op);
}

Params kernel_params(const Problem& problem) {
  Params params = to_params(problem);
  params.set("op", kernel_op_name(op_of(problem), packing_of(problem)));
  if (params.text("op") != kExpertsOp) return params;
  for (const char* key : {"top_k", "weight_on", "unsummed", "ep_size", "ep_rank"}) params.erase(key);
  return params;
}

TensorTypes quantized_x_types(const LayerSpec& spec, int64_t rows) {
  TensorTypes types = activation_types("x_q", spec.scheme.activations, rows, spec.hidden);
  if (!spec.scheme.activations.global_per_row) types.erase("x_q_scale2");
  return types;
}

TensorTypes kernel_input_types(const Problem& problem) {
  TensorTypes types = types_of(problem.inputs);
  if (has_quantized_x(problem))
    types.merge(quantized_x_types(layer_spec(problem), types.extract("x").mapped().shape.front()));
  types = packed_types(problem, std::move(types));
  const Packing packing = packing_of(problem);
  if (packing.grouped()) types["counts"] = {DType::I32, {held_experts(problem)}};
  if (packing.rows == RowForm::Contiguous) types["row_experts"] = {DType::I32, axes_of(problem)};
  if (op_of(problem) == Op::Combine) types["route_rows"] = {DType::I32, problem.find("topk_ids").shape()};
  drop_routes(problem, types);
  return types;
}

TensorTypes kernel_output_types(const Problem& problem) {
  return packed_types(problem, output_types(problem));
}

TensorMap packed_tensors(const Problem& problem, const RowGrouping& grouping, TensorMap plain,
                         int64_t routes_per_row) {
  for (auto& [name, tensor] : plain) {
    if (!has_rows(problem, name)) continue;
    if (!grouping.axes.empty()) {
      tensor = is_row_scale(name) ? spread_rows(grouping, tensor.reshaped({tensor.size(), 1}), routes_per_row)
                                        .reshaped(grouping.axes)
                                  : spread_rows(grouping, tensor, routes_per_row);
    }
    if (is_scale(name)) tensor = lay_out_scales(tensor, packing_of(problem).scales);
  }
  return plain;
}

TensorMap unpacked_tensors(const Problem& problem, const RowGrouping& grouping, TensorMap packed,
                           const TensorTypes& plain) {
  for (const auto& [name, type] : plain) {
    if (!has_rows(problem, name)) continue;
    Tensor tensor = require_tensor(packed, name);
    const TensorType grouped = grouped_type(name, type, grouping.axes);
    const ScaleLayout layout = is_scale(name) ? packing_of(problem).scales : ScaleLayout::Rows;
    if (const TensorType found{tensor.dtype(), tensor.shape()}; found != laid_out_type(grouped, layout))
      refuse("the tensor '{}' is {}, but must be {}", name, to_string(found),
             to_string(laid_out_type(grouped, layout)));
    tensor = plain_scales(tensor, layout, grouped);
    if (!grouping.axes.empty())
      tensor = collect_rows(grouping.rows, is_row_scale(name) ? tensor.reshaped({tensor.size(), 1}) : tensor);
    packed[name] = tensor.reshaped(type.shape);
  }
  return packed;
}

TensorMap kernel_inputs(const Problem& problem) {
  TensorMap inputs = problem.inputs;
  if (has_quantized_x(problem)) {
    inputs.erase("x");
    inputs.merge(senders_codes(problem));
  }
  RowGrouping grouping = grouping_of(problem);
  const LayerSpec* layer = find_layer(problem);
  inputs = packed_tensors(problem, grouping, std::move(inputs), layer != nullptr ? layer->top_k : 1);
  inputs.merge(grouping.tensors);
  if (op_of(problem) == Op::Combine) {
    inputs["route_rows"] =
        Tensor::from_values(DType::I32, problem.find("topk_ids").shape(),
                            std::vector<int32_t>(grouping.rows.begin(), grouping.rows.end()));
  }
  drop_routes(problem, inputs);
  return inputs;
}

TensorMap results_of_kernel(const Problem& problem, TensorMap written) {
  if (op_of(problem) == Op::Align) clear_unused_blocks(problem, written);
  if (op_of(problem) != Op::ActivationQuantize && !packing_of(problem).grouped()) return written;
  return unpacked_tensors(problem, grouping_of(problem), std::move(written), output_types(problem));
}

int64_t first_real_row(const Problem& problem) {
  const RowGrouping grouping = grouping_of(problem);
  const auto found = std::ranges::find_if(grouping.rows, [](int64_t row) { return row >= 0; });
  return found != grouping.rows.end() ? *found : 0;
}

bool writes_plain_out(const Problem& problem) {
  return op_of(problem) == Op::MoeLayer && !packing_of(problem).grouped();
}

double bytes_of_call(const Problem& problem) {
  const RowGrouping grouping = grouping_of(problem);
  const auto real_rows =
      static_cast<double>(std::ranges::count_if(grouping.rows, [](int64_t row) { return row >= 0; }));
  const double share = grouping.axes.empty()
                           ? 1
                           : real_rows / std::max(static_cast<double>(element_count(grouping.axes)), 1.0);
  double bytes = 0;
  for (const TensorTypes& types : {kernel_input_types(problem), kernel_output_types(problem)}) {
    for (const auto& entry : types)
      bytes += byte_size({entry}) * (has_rows(problem, entry.first) ? share : 1);
  }
  return bytes;
}

}  // namespace moecheck
