// The ops of docs/expert-parallel.md. Counts stay on the device.
#include <algorithm>

#include "errors.h"
#include "expert_pass.h"
#include "kernels/combine.h"
#include "kernels/row_kernels.h"
#include "ops.h"
#include "quantized_rows.h"

namespace cuda_backend {
namespace {

enum class RowOrder : uint8_t { Tokens, Masked, Contiguous };

int read_alignment(const Call& call) {
  const int64_t alignment = call.integer("alignment", 128);
  require(alignment > 0 && alignment <= 1 << 16, "alignment must be from 1 to 65536");
  return static_cast<int>(alignment);
}

// One route for each row of that input. Padding has no expert.
Routes routes_of_rows(const Call& call, const std::string& input) {
  Routes routes = every_row(call.row_count(input));
  const auto order = static_cast<RowOrder>(call.choice("rows", "tokens", {"tokens", "masked", "contiguous"}));
  if (order == RowOrder::Tokens || routes.tokens == 0) return routes;
  routes.experts = routes.local_experts = call.size("counts", 0);
  require(routes.experts > 0, "there are rows, but no experts");
  RowGroups& groups = routes.groups;
  groups.counts = call.input<int32_t>("counts");
  const int room = ceil_div(routes.tokens, routes.experts);
  if (order == RowOrder::Masked) {
    groups.capacity = room;
    groups.expected = static_cast<int>(std::clamp<int64_t>(call.integer("expected_rows", room), 1, room));
  } else {
    groups.alignment = read_alignment(call);
    // Each expert has room for the most padding that it can need.
    groups.expected = std::max(1, room - (groups.alignment - 1));
    routes.ids = call.input<void>("row_experts");
    routes.ids_pitch = 1;
  }
  return routes;
}

}  // namespace

void add_experts(Queue& queue, const PackedExperts& experts) {
  const Call& call = queue.call();
  const bool quantized = call.flag("quantized_x", false);
  const Routes routes = routes_of_rows(call, quantized ? "x_q" : "x");
  if (routes.tokens == 0) return;
  require(routes.groups.exist() && routes.experts == experts.w13.experts(),
          "rows must be grouped by the weights' experts");
  require(quantized || call.rows("x").dtype == experts.w13.scheme().dtype, "x must have the layer's dtype");
  ExpertPass pass(queue, experts, routes, true, true);
  auto* out = call.output<uint16_t>("out");
  const bool aligned = reinterpret_cast<uintptr_t>(out) % 16 == 0;
  const Rows y = pass.add(quantized ? pass.take_quantized_input() : pass.quantize_input(call.rows("x")),
                          aligned ? out : nullptr);
  if (y.data != out)
    queue.add(CopyRows{y.data, out, y.pitch, y.columns, y.columns, y.columns, sizeof(uint16_t), routes});
  queue.mark("out");
}

void add_align(Queue& queue) {
  const Call& call = queue.call();
  const int64_t experts = call.integer("experts", 0);
  require(experts > 0 && experts <= SortRoutes::kMaxExperts, "more than 4096 experts");
  Routes routes = given_routes(call, "topk_ids");
  require(int64_t{routes.tokens} * routes.slots <= 1 << 30, "too many routes for one call");
  routes.expert_map = call.input<int32_t>("expert_map");
  routes.experts = routes.local_experts = static_cast<int>(experts);
  queue.add(AlignRoutes{routes, queue.allocate<int32_t>(SortRoutes::kMaxBlocks * (experts + 1)),
                        read_alignment(call), call.output<int32_t>("padded_count"),
                        call.output<int32_t>("sorted_routes"), call.output<int32_t>("block_experts")});
}

void add_activation_quantize(Queue& queue) {
  const Call& call = queue.call();
  const Rows z = call.rows("z");
  require(z.dtype != Dtype::F32, "z must be bf16 or fp16");
  const QuantizerInput input{z, routes_of_rows(call, "z"), queue.gpu().activation(call, z.dtype)};
  const ActivationFormat format = choose_quantizer(read_scheme(call), call, "act_scale");
  add_quantizer(
      queue, {input, call.input<float>("act_scale"), quantized_output(call, format, "z", input.columns())});
}

void add_combine(Queue& queue) {
  const Call& call = queue.call();
  const Rows y = call.rows("y");
  require(y.dtype != Dtype::F32, "y must be bf16 or fp16");
  queue.add(CombineRows{y, given_routes(call, "route_rows"), call.output<uint16_t>("out")});
}

}  // namespace cuda_backend
