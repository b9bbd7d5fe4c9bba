#include <array>
#include <map>

#include "harness/tests/support/outside_ops.h"
#include "harness/tests/support/stack_tensors.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/formats/convert.h"
#include "reference/layer/sharding.h"
#include "reference/layouts/maps.h"
#include "reference/layouts/routing_buffers.h"
#include "reference/layouts/weight_layout.h"
#include "reference/quantize/weight_preparation.h"

namespace moecheck {
namespace {

constexpr int64_t kMxGroup = 32;
constexpr EnumNames<bool, 2> kIsVllm{"variant", {"sglang", "vllm"}};

Tensor i32_list(const std::vector<int64_t>& values) {
  return Tensor::from_values(DType::I32, {std::ssize(values)},
                             std::vector<int32_t>(values.begin(), values.end()));
}

int64_t count_parameter(const Params& params, std::string_view key) {
  const int64_t count = params.integer(key);
  if (count < 1 || count > (1 << 16)) refuse("{} must be from 1 to 65536, not {}", key, count);
  return count;
}

// An op from `x` to `out` through the map that `extend` builds.
VectorOp map_op(std::string_view name, void (*extend)(IndexMap&, const Params&, int64_t element_bytes)) {
  return {name, [extend](const Params& params, const TensorMap& inputs) {
            const Tensor& x = require_tensor(inputs, "x");
            IndexMap map(x.shape());
            extend(map, params, static_cast<int64_t>(byte_width(x.dtype())));
            return TensorMap{{"out", map.apply(x)}};
          }};
}

template <void (*Extend)(IndexMap&)>
void plain(IndexMap& map, const Params& /*params*/, int64_t /*element_bytes*/) {
  Extend(map);
}

void flatten(IndexMap& map) { map.reshape({element_count(map.shape())}); }

void shuffle_expert_scales(IndexMap& map, const Params& params, int64_t /*element_bytes*/) {
  const int64_t experts = count_parameter(params, "num_experts");
  if (map.shape().size() != 2 || map.rows() % experts != 0)
    refuse("scales of shape {} do not fit {} experts", to_string(map.shape()), experts);
  map.reshape({experts, map.rows() / experts, map.cols()});
  layouts::aiter_shuffle_scales(map, params.flag("gate_up"), layouts::kE8m0One);
  map.reshape({experts * map.rows(), map.cols()});
}

void rocm_pad(IndexMap& map, const Params& params, int64_t element_bytes) {
  if (kIsVllm.parse(params.text("variant"))) return layouts::vllm_rocm_pad(map, element_bytes);
  layouts::sglang_rocm_pad(map);
}

// A `format` of the prepare ops, in our terms.
struct Chain {
  std::string_view name;
  std::string_view scheme;
  std::string_view layout;
  std::string_view input_layout = "canonical";
};
constexpr std::array<Chain, 7> kTrtllmChains{{{"bf16", "bf16", "trtllm"},
                                              {"fp8_tensor", "fp8_tensor", "trtllm"},
                                              {"fp8_block", "fp8_block", "trtllm"},
                                              {"fp8_block_shuffled", "fp8_block", "trtllm_block_major"},
                                              {"mxfp8", "mxfp8", "trtllm"},
                                              {"nvfp4", "nvfp4", "trtllm"},
                                              {"mxfp4_gptoss", "mxfp4_a16", "trtllm", "interleaved"}}};
constexpr std::array<Chain, 2> kAiterChains{{{"w4a4", "mxfp4", "aiter"}, {"a8w4", "mxfp4_a8", "aiter_a8w4"}}};

TensorMap run_chain(const Chain& chain, const TensorMap& inputs) {
  const std::map<std::string, std::string> our_names{{"w13", "w13"},           {"w13_scale", "w13_scale"},
                                                     {"w13_bias", "b13"},      {"w2", "w2"},
                                                     {"w2_scale", "w2_scale"}, {"w2_bias", "b2"}};
  TensorMap tensors;
  for (const auto& [theirs, ours] : our_names) {
    if (inputs.contains(theirs)) tensors[ours] = inputs.at(theirs);
  }
  const LayerSpec spec{.scheme = find_scheme(chain.scheme),
                       .hidden = require_tensor(inputs, "w2").dim(1),
                       .intermediate = require_tensor(inputs, "w13").dim(1) / 2};
  tensors = all_tensors(
      arrange_weights(restore_weights(make_problem(spec, tensors), chain.input_layout), chain.layout));
  TensorMap outputs;
  for (const auto& [theirs, ours] : our_names) {
    if (tensors.contains(ours)) outputs["out_" + theirs] = tensors.at(ours);
  }
  return outputs;
}

TensorMap trtllm_prepare(const Params& params, const TensorMap& inputs) {
  TensorMap outputs = run_chain(find_by_name(kTrtllmChains, params.text("format"), "format"), inputs);
  if (!inputs.contains("a1_scale")) return outputs;
  const auto values = [&inputs](std::string_view name) { return to_floats(require_tensor(inputs, name)); };
  const TrtllmScales scales =
      trtllm_scales(values("a1_scale"), values("w13_scale"), values("a2_scale"), values("w2_scale"));
  outputs.insert(
      {{"out_scale1", scales.linear}, {"out_scale1_gate", scales.gate}, {"out_scale2", scales.output}});
  return outputs;
}

TensorMap aiter_prepare(const Params& params, const TensorMap& inputs) {
  const Chain& chain = find_by_name(kAiterChains, params.text("format"), "format");
  TensorMap outputs = run_chain(chain, inputs);
  for (auto& [name, tensor] : outputs) {
    // MegaMoE keeps all experts' scales as one matrix.
    if (chain.name == "a8w4" && name.ends_with("_scale"))
      tensor = tensor.reshaped({tensor.dim(0) * tensor.dim(1), tensor.dim(2)});
  }
  return outputs;
}

RouteTensors routes_of(const TensorMap& inputs) {
  return {require_tensor(inputs, "topk_ids"), require_tensor(inputs, "topk_weights")};
}

TensorMap pack(const Params& params, const TensorMap& inputs) {
  constexpr EnumNames<TopkPacking, 2> kPackings{"variant", {"masked", "sglang"}};
  return {{"out", pack_topk(routes_of(inputs), kPackings.parse(params.text("variant")))}};
}

TensorMap aiter_moe_sorting(const Params& params, const TensorMap& inputs) {
  const RouteTensors routes = routes_of(inputs);
  const SortedRoutes sorted = aiter_sort_routes(routes, params.integer("num_experts"),
                                                params.integer("block"), find_tensor(inputs, "expert_mask"));
  return {{"sorted_ids", sorted.ids},
          {"sorted_weights", sorted.weights},
          {"sorted_expert_ids", sorted.block_experts},
          {"num_valid_ids", i32_list({sorted.ids.size(), routes.ids.dim(0)})},
          {"capacity", i32_list({sorted.capacity})}};
}

TensorMap moe_align(const Params& params, const TensorMap& inputs) {
  const Tensor& ids = require_tensor(inputs, "topk_ids");
  const int64_t experts = params.integer("num_experts");
  const int64_t block = params.integer("block");
  const SortedRoutes sorted = kIsVllm.parse(params.text("variant"))
                                  ? vllm_align_routes(ids, experts, block, find_tensor(inputs, "expert_map"))
                                  : sglang_align_routes(ids, experts, block);
  return {{"sorted_ids", sorted.ids},
          {"expert_ids", sorted.block_experts},
          {"num_padded", i32_list({sorted.ids.size()})},
          {"capacity", i32_list({sorted.capacity})}};
}

// Each rank's tensors, along a new first axis.
TensorMap for_all_ranks(int64_t ranks, const std::function<TensorMap(Rank)>& of_rank) {
  std::map<std::string, std::vector<Tensor>> parts;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (const auto& [name, tensor] : of_rank({ranks, rank})) parts[name].push_back(tensor);
  }
  TensorMap outputs;
  for (const auto& [name, tensors] : parts) outputs[name] = stack_tensors(tensors);
  return outputs;
}

TensorMap expert_maps(const Params& params, const TensorMap& /*inputs*/) {
  constexpr EnumNames<Placement, 2> kPlacements{"placement", {"linear", "round_robin"}};
  const Placement placement = kPlacements.parse(params.text("placement"));
  return for_all_ranks(count_parameter(params, "ep_size"), [&](Rank ep) -> TensorMap {
    const AiterPlacement held = aiter_placement(
        make_expert_map(count_parameter(params, "num_experts"), ep, placement), params.integer("num_shared"));
    return {{"expert_map", held.expert_map},
            {"expert_mask", held.expert_mask},
            {"num_local", i32_list({held.local_experts})[0]}};
  });
}

TensorMap append_shared(const Params& params, const TensorMap& inputs) {
  const RouteTensors routes = append_shared_expert(routes_of(inputs), params.integer("num_experts"),
                                                   params.integer("ep_size"), params.integer("ep_rank"));
  return {{"out_ids", routes.ids}, {"out_weights", routes.weights}};
}

// Each expert's gate rows above its up rows.
Tensor fuse_halves(const Tensor& gate, const Tensor& up) {
  if (gate.rank() != 3)
    refuse("projections must be [experts, rows, columns], not {}", to_string(gate.shape()));
  IndexMap map({2 * gate.dim(0), gate.dim(1) * gate.dim(2)});
  layouts::interleave_halves(map);
  return map.apply(stack_tensors({gate, up}).reshaped(map.input_shape()))
      .reshaped({gate.dim(0), 2 * gate.dim(1), gate.dim(2)});
}

TensorMap tp_shard(const Params& params, const TensorMap& inputs) {
  enum class Scales : uint8_t { None, Channel, Mxfp4, Block };
  constexpr EnumNames<Scales, 4> kScales{"kind of scales", {"none", "channel", "mxfp4", "block"}};
  const Scales scales = kScales.parse(params.text("scales"));
  const int64_t block = scales == Scales::Block ? count_parameter(params, "block") : 1;
  const auto input = [&inputs](std::string_view name) { return require_tensor(inputs, name); };
  return for_all_ranks(count_parameter(params, "tp_size"), [&](Rank tp) {
    const ChannelCut cut = equal_cut(input("gate").dim(1), tp, params.integer("pad_to"));
    const bool mxfp4 = scales == Scales::Mxfp4;
    TensorMap shard{
        {"out_w13", cut_channels(fuse_halves(input("gate"), input("up")), cut, {.axis = 1, .runs = 2})},
        {"out_w2", cut_channels(input("down"), cut, {2, mxfp4 ? 2 : 1})}};
    if (scales == Scales::None) return shard;
    shard["out_w13_scale"] =
        cut_channels(fuse_halves(input("gate_scale"), input("up_scale")), cut, {1, block, 2});
    shard["out_w2_scale"] = scales == Scales::Channel
                                ? input("down_scale")
                                : cut_channels(input("down_scale"), cut, {2, mxfp4 ? kMxGroup : block});
    return shard;
  });
}

TensorMap gptoss_tp_shard(const Params& params, const TensorMap& inputs) {
  const Rank tp{params.integer("tp_size"), params.integer("tp_rank")};
  const ChannelCut cut = whole_group_cut(require_tensor(inputs, "w13").dim(1) / 2, tp, kMxGroup);
  const ChannelAxis alternating{.axis = 1, .entries = 2};
  const std::map<std::string, ChannelAxis> axes{{"w13", alternating},
                                                {"w13_scale", alternating},
                                                {"w13_bias", alternating},
                                                {"w2", {2, 2}},
                                                {"w2_scale", {2, kMxGroup}}};
  const Tensor& bias = require_tensor(inputs, "w2_bias");
  TensorMap outputs{{"out_w2_bias", tp.index == 0 ? bias : Tensor(bias.dtype(), bias.shape())}};
  for (const auto& [name, axis] : axes)
    outputs["out_" + name] = cut_channels(require_tensor(inputs, name), cut, axis);
  return outputs;
}

}  // namespace

std::vector<VectorOp> layout_vector_ops() {
  using namespace layouts;
  return {
      map_op("swap_halves", plain<swap_halves>),
      map_op("interleave_halves", plain<interleave_halves>),
      map_op("gptoss_deinterleave", plain<deinterleave_halves>),
      map_op("transpose_act_scales", plain<transpose>),
      map_op("aiter_e8m0_shuffle", plain<aiter_e8m0_shuffle>),
      map_op("trtllm_shuffle_rows", [](IndexMap& map, const Params& params,
                                       int64_t) { trtllm_shuffle_rows(map, params.integer("tile_m")); }),
      map_op("trtllm_shuffle_sf",
             [](IndexMap& map, const Params& params, int64_t) {
               trtllm_shuffle_scales(map, params.integer("tile_m"));
               flatten(map);
             }),
      map_op("sf_swizzle",
             [](IndexMap& map, const Params& params, int64_t) {
               swizzle_scales(map, params.integer("tile_rows"));
               flatten(map);
             }),
      map_op("block_major_k", [](IndexMap& map, const Params& params,
                                 int64_t) { block_major_k(map, params.integer("block_k")); }),
      map_op("aiter_shuffle_weight",
             [](IndexMap& map, const Params& params, int64_t element_bytes) {
               aiter_shuffle_weight(map, params.flag("use_int4") ? 32 : 16 / element_bytes);
             }),
      map_op("aiter_shuffle_weight_a16w4",
             [](IndexMap& map, const Params& params, int64_t) {
               aiter_shuffle_weight_a16w4(map, params.flag("gate_up"));
             }),
      map_op("aiter_shuffle_scale_a16w4", shuffle_expert_scales),
      map_op("rocm_pad", rocm_pad),
      {"trtllm_prepare", trtllm_prepare},
      {"aiter_prepare", aiter_prepare},
      {"pack_topk", pack},
      {"aiter_moe_sorting", aiter_moe_sorting},
      {"moe_align", moe_align},
      {"expert_map", expert_maps},
      {"append_shared_expert", append_shared},
      {"tp_shard", tp_shard},
      {"gptoss_tp_shard", gptoss_tp_shard},
  };
}

}  // namespace moecheck
