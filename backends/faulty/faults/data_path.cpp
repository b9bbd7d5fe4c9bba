// Faults of the expert-parallel data path.
#include <algorithm>

#include "backends/faulty/faults/tables.h"
#include "reference/exchange/steps.h"
#include "reference/formats/convert.h"
#include "reference/layer/places.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck::faulty {
namespace {

bool is_masked(const Call& call) { return packing_of(call.problem).rows == RowForm::Masked; }
bool has_copies(const Call& call) { return call.is_layer() && call.layer.redundant > 0; }
bool gets_float_scales(const Call& call) {
  return call.is_layer() && call.layer.quantized_x && call.scheme.activations.blocked() &&
         call.scheme.activations.scale == &kF32 && call.layer.packing.scales != ScaleLayout::Packed;
}

// A copy of that tensor, in its place.
template <typename T>
std::span<T> own_values(TensorMap& tensors, const std::string& name) {
  Tensor& tensor = tensors.at(name);
  tensor = tensor.clone();
  return tensor.mutable_values<T>();
}

// With a scale for each row, computing the padding too would be harmless.
void take_padding_for_rows(const Call& /*call*/, TensorMap& tensors) {
  std::ranges::fill(own_values<int32_t>(tensors, "counts"), static_cast<int32_t>(tensors.at("x").dim(1)));
}

void lower_full_counts(const Call& call, TensorMap& tensors) {
  const int64_t capacity =
      tensors.at(call.op == Op::ActivationQuantize ? "z"
                 : call.layer.quantized_x          ? "x_q"
                                                   : "x")
          .dim(1);
  for (int32_t& count : own_values<int32_t>(tensors, "counts"))
    count = std::min(count, static_cast<int32_t>(capacity - 1));
}

void cap_counts_at_hint(const Call& call, TensorMap& tensors) {
  constexpr int64_t kTileRows = 64;
  const auto most = static_cast<int32_t>(round_up(packing_of(call.problem).expected_rows, kTileRows));
  for (int32_t& count : own_values<int32_t>(tensors, "counts")) count = std::min(count, most);
}

// Scale g of row r is read at r + g, and not at r + g times the number of rows.
void ignore_column_stride(const Call& /*call*/, TensorMap& tensors) {
  const Tensor given = tensors.at("x_q_scale");
  const int64_t rows = given.dim(-1);
  const int64_t per_expert = rows * given.dim(-2);
  const std::span<float> read = own_values<float>(tensors, "x_q_scale");
  for (int64_t i = 0; i < given.size(); ++i)
    read[i] = given.values<float>()[i - i % per_expert + i % rows + i % per_expert / rows];
}

void keep_only_exponents(const Call& /*call*/, TensorMap& tensors) {
  for (uint32_t& bits : own_values<uint32_t>(tensors, "x_q_scale"))
    bits &= ~uint32_t{0} << kF32.mantissa_bits;
}

void prefer_local_copies(Call& call) {
  const ExpertLocator locator(call.layer, call.problem, call.tokens);
  const int64_t most = call.problem.find("replicas").dim(1);
  const std::span<int32_t> replicas = own_values<int32_t>(call.problem.weights, "replicas");
  for (int64_t id = 0; id < call.layer.experts; ++id) {
    const std::span<int32_t> copies = replicas.subspan(id * most, most);
    const auto here =
        std::ranges::find_if(copies, [&](int32_t copy) { return copy >= 0 && locator.local(copy) >= 0; });
    if (here != copies.end()) std::ranges::fill(copies, int32_t{*here});
  }
}

void skip_second_copy(const Call& call, const ExpertRoutes& routes, Expert& expert) {
  if (routes.shared()) return;
  const ExpertLocator locator(call.layer, call.problem, call.tokens);
  const auto is_earlier_here = [&](int32_t copy) {
    return copy >= 0 && locator.local(copy) >= 0 && locator.local(copy) < routes.local;
  };
  if (std::ranges::any_of(call.problem.find("replicas")[routes.id].values<int32_t>(), is_earlier_here))
    expert.w2.codes = Tensor(expert.w2.codes.dtype(), expert.w2.codes.shape());
}

// What was first seen at the weights' address stays, for the tensors that `is_kept` names.
template <bool (*kIsKept)(std::string_view)>
void keep_from_before_the_move(Call& call) {
  Caches* caches = call.surroundings.caches;
  if (caches == nullptr) return;
  TensorMap tensors = all_tensors(call.problem);
  TensorMap kept;
  for (const auto& [name, tensor] : tensors) {
    if (kIsKept(name)) kept[name] = tensor.clone();
  }
  TensorMap& cached = caches->experts_by_address[call.problem.experts->expert(0).at("w13").bytes().data()];
  if (types_of(cached) != types_of(kept)) cached = kept;
  for (const auto& [name, tensor] : cached) tensors[name] = tensor;
  call.problem = make_problem(call.problem.op, tensors);
}

bool is_weight_scale(std::string_view name) { return name.starts_with("w") && name.ends_with("_scale"); }
bool is_replica_table(std::string_view name) { return name.starts_with("replica"); }

// Each rank quantizes its tokens under a scale of its own, and the experts take the first rank's for all.
void mix_scales_of_ranks(Call& call) {
  Tensor& x = call.problem.inputs.at("x");
  std::vector<float> values = to_floats(x);
  std::optional<float> first_amax;
  for (const TokenRange& range : token_ranges(call.layer.collective.value(), call.tokens)) {
    const std::span<float> own = std::span(values).subspan(range.begin * x.dim(1), range.size() * x.dim(1));
    const float amax = largest_magnitude(own);
    if (amax == 0) continue;
    if (!first_amax) first_amax = amax;
    for (float& value : own) value *= *first_amax / amax;
  }
  x = encode_all(*call.scheme.dtype, x.shape(), values);
}

void index_map_from_its_end(Call& call) {
  std::vector<int64_t> ids = to_integers(call.problem.find("topk_ids"));
  std::ranges::replace(ids, -1, std::get<AlignSpec>(call.problem.op).experts - 1);
  Tensor& given = call.problem.inputs.at("topk_ids");
  given = Tensor::from_values(DType::I64, given.shape(), ids);
}

void keep_first_route_of_each_block(const Call& call, TensorMap& outputs) {
  const std::span<int32_t> sorted = own_values<int32_t>(outputs, "sorted_routes");
  for (int64_t entry = 0; entry < std::ssize(sorted); ++entry) {
    if (entry % std::get<AlignSpec>(call.problem.op).alignment != 0)
      sorted[entry] = static_cast<int32_t>(call.problem.find("topk_ids").size());
  }
}

void give_an_empty_expert_a_route(const Call& call, TensorMap& outputs) {
  const auto& [experts, alignment] = std::get<AlignSpec>(call.problem.op);
  const std::span<int32_t> blocks = own_values<int32_t>(outputs, "block_experts");
  int32_t& used = own_values<int32_t>(outputs, "padded_count").front();
  for (int32_t expert = 0; expert < experts && used / alignment < std::ssize(blocks); ++expert) {
    if (std::ranges::count(blocks, expert) > 0) continue;
    blocks[used / alignment] = expert;
    own_values<int32_t>(outputs, "sorted_routes")[used] = 0;
    used += static_cast<int32_t>(alignment);
  }
}

void add_every_slot(const Call& /*call*/, TensorMap& tensors) {
  const std::span<int32_t> rows = own_values<int32_t>(tensors, "route_rows");
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::replace(own_values<int32_t>(tensors, "topk_ids"), -1, 0);
}

}  // namespace

std::vector<Fault> data_path_faults() {
  return {
      // https://github.com/vllm-project/vllm/issues/50511
      {.name = "padding-into-tensor-scale",
       .description = "a dynamic per-tensor scale covers the padding rows too",
       .applies =
           [](const Call& c) {
             return c.is_layer() && is_masked(c) && !c.layer.quantized_x && c.scheme.activations.per_tensor();
           },
       .receive = take_padding_for_rows,
       .repeatable = false},
      {.name = "full-count-one-short",
       .description = "a count is clamped to the last row's index, so a full expert loses that row",
       .applies = [](const Call& c) { return c.op != Op::Combine && is_masked(c); },
       .receive = lower_full_counts,
       .repeatable = false},
      // https://github.com/NVIDIA/TensorRT-LLM/issues/15155
      {.name = "empty-count-one-over",
       .description = "an expert without routes is given one",
       .applies = [](const Call& c) { return c.op == Op::Align && !c.has("expert_map"); },
       .finish = give_an_empty_expert_a_route},
      {.name = "hint-limits-rows",
       .description = "tiles are launched for the expected count of rows, and not for the true one",
       .applies = [](const Call& c) { return c.is_layer() && is_masked(c); },
       .receive = cap_counts_at_hint,
       .repeatable = false},
      // https://github.com/vllm-project/vllm/issues/53345
      {.name = "scale-stride-ignored",
       .description = "scales that are stored by column are read with a stride of 1 between groups",
       .applies =
           [](const Call& c) {
             return gets_float_scales(c) && c.layer.packing.scales == ScaleLayout::Columns;
           },
       .receive = ignore_column_stride,
       .repeatable = false},
      // https://github.com/sgl-project/sglang/issues/31529
      {.name = "sent-scales-dropped",
       .description = "the codes of a dispatch are taken without their scales",
       .applies = gets_float_scales,
       .receive =
           [](const Call&, TensorMap& tensors) {
             std::ranges::fill(own_values<float>(tensors, "x_q_scale"), 1.0F);
           },
       .repeatable = false},
      // https://github.com/sgl-project/sglang/issues/25733
      {.name = "sent-scales-as-exponents",
       .description = "float32 scales are taken for powers of two, and lose their mantissas",
       .applies = gets_float_scales,
       .receive = keep_only_exponents,
       .repeatable = false},
      // https://github.com/sgl-project/sglang/issues/32962
      {.name = "copy-summed-twice",
       .description = "each rank picks its own copy of an expert, so several ranks run the same route",
       .applies = [](const Call& c) { return has_copies(c) && c.has("expert_map"); },
       .configure = prefer_local_copies},
      // https://github.com/deepseek-ai/EPLB/issues/22
      {.name = "second-copy-not-loaded",
       .description = "of two copies of an expert on one rank, only the first gets its weights",
       .applies = has_copies,
       .load = skip_second_copy},
      // https://github.com/sgl-project/sglang/issues/17158
      {.name = "scales-not-moved",
       .description = "when experts move, the scales of their weights stay behind",
       .applies = [](const Call& c) { return has_copies(c) && c.scheme.weights.scaled(); },
       .configure = keep_from_before_the_move<is_weight_scale>,
       .remembers = true,
       .repeatable = false},
      // https://github.com/PrimeIntellect-ai/prime-rl/issues/3583
      {.name = "placement-stale",
       .description = "after experts have moved, routes still follow the first placement",
       .applies = has_copies,
       .configure = keep_from_before_the_move<is_replica_table>,
       .remembers = true,
       .repeatable = false},
      // https://github.com/vllm-project/vllm/issues/54683
      {.name = "rank-scales-mixed",
       .description =
           "each rank quantizes under its own per-tensor scale, and the experts apply one of them to all",
       .applies =
           [](const Call& c) {
             return c.is_layer() && c.layer.rank_scales() != RankScales::None && c.layer.collective->spread;
           },
       .configure = mix_scales_of_ranks},
      // https://github.com/vllm-project/vllm-xpu-kernels/issues/453
      {.name = "align-drops-routes",
       .description = "only the first route of a block is written",
       .applies = [](const Call& c) { return c.op == Op::Align; },
       .finish = keep_first_route_of_each_block},
      // https://github.com/vllm-project/vllm/issues/42034
      {.name = "align-negative-id",
       .description = "the id -1 indexes the expert map from its end",
       .applies = [](const Call& c) { return c.op == Op::Align && c.has("expert_map"); },
       .configure = index_map_from_its_end},
      // https://github.com/sgl-project/sglang/issues/12701
      {.name = "combine-stale-slot",
       .description = "the combine adds the stale rows of slots that are not on this rank",
       .applies = [](const Call& c) { return c.op == Op::Combine && !packing_of(c.problem).grouped(); },
       .receive = add_every_slot,
       .repeatable = false},
  };
}

}  // namespace moecheck::faulty
