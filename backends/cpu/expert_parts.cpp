#include "expert_parts.h"

#include <algorithm>
#include <map>

#include "activation.h"
#include "grouped_rows.h"
#include "host.h"
#include "layer.h"
#include "quantizer.h"

namespace cpu_backend {

void run_experts(const Call& call) {
  const DLTensor& out = required_output(call, "out");
  const GroupedRows rows(call, out);
  const int64_t width = out.shape[out.ndim - 1];
  const DLTensor* x = moecheck_input(&call, "x");
  Choices choices{
      1, {rows.experts().begin(), rows.experts().end()}, std::vector(rows.experts().size(), 1.0F)};
  const Rows y = layer_sums(
      call, x != nullptr ? rows.load_values(*x) : rows.load_quantized(read_scheme(call).activations, width),
      std::move(choices), Serves::Routed);
  for (int64_t i = 0; i < y.count; ++i) store_values(&out, rows.places()[i] * width, y[i]);
}

// As in vLLM, the routes of other ranks are sorted too, into blocks that are marked -1.
void run_align(const Call& call) {
  const DLTensor& ids = required_input(call, "topk_ids");
  const DLTensor* expert_map = moecheck_input(&call, "expert_map");
  const int64_t alignment = moecheck_int(&call, "alignment", 1);
  const auto routes = static_cast<int32_t>(element_count(ids));
  std::map<int64_t, std::vector<int32_t>> by_expert;
  for (int32_t route = 0; route < routes; ++route) {
    const int64_t id = load_integer(ids, route / ids.shape[1], route % ids.shape[1]);
    if (id >= 0 && id < moecheck_int(&call, "experts", 0)) by_expert[id].push_back(route);
  }
  auto* sorted = static_cast<int32_t*>(required_output(call, "sorted_routes").data);
  auto* blocks = static_cast<int32_t*>(required_output(call, "block_experts").data);
  int64_t used = 0;
  for (auto& [id, own] : by_expert) {
    const int64_t count = blocks_in(std::ssize(own), alignment);
    own.resize(count * alignment, routes);
    std::ranges::copy(own, sorted + used);
    std::fill_n(blocks + used / alignment, count,
                static_cast<int32_t>(expert_map != nullptr ? load_integer(*expert_map, id) : id));
    used += std::ssize(own);
  }
  *static_cast<int32_t*>(required_output(call, "padded_count").data) = static_cast<int32_t>(used);
}

void run_activation_quantize(const Call& call) {
  const Scheme scheme = read_scheme(call);
  const Storage& target = scheme.activations;
  const Activation activation(call);
  const GroupedRows rows(call, required_input(call, "z"));
  const Rows z = rows.load_values(required_input(call, "z"));
  Rows h(z.count, z.width / (activation.gated() ? 2 : 1));
  for_each_row(h.count, h.width, [&](int64_t row) {
    activation.apply(z[row].first(h.width), z[row].last(h.width), h[row]);
    round_each(scheme.dtype, h[row]);
  });
  const DLTensor& scale = required_output(call, "scale");
  const bool per_tensor = target.coverage == Coverage::Tensor;
  Rows scales(h.count, target.coverage == Coverage::Block ? blocks_in(h.width, target.block_columns) : 1);
  Quantizer(call, target, "act_scale")
      .apply(h, {&required_output(call, "q"), per_tensor ? &scale : nullptr, rows.places(),
                 moecheck_output(&call, "scale2"), &scales});
  if (!per_tensor) rows.store_scales(target, scales, scale);
}

void run_combine(const Call& call) {
  const DLTensor& y = required_input(call, "y");
  const DLTensor& route_rows = required_input(call, "route_rows");
  const DLTensor& out = required_output(call, "out");
  const Rows weights = load_rows(required_input(call, "topk_weights"));
  const int64_t width = out.shape[1];
  for_each_row(weights.count, width, [&](int64_t token) {
    std::vector<float> sum(width);
    std::vector<float> term(width);
    for (int64_t slot = 0; slot < weights.width; ++slot) {
      const int64_t row = load_integer(route_rows, token, slot);
      if (row < 0) continue;
      load(float_type(y), y.data, row * width, term);
      for (int64_t c = 0; c < width; ++c) sum[c] += weights[token][slot] * term[c];
    }
    store_values(&out, token * width, sum);
  });
}

}  // namespace cpu_backend
