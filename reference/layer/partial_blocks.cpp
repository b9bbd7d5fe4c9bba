#include "reference/layer/partial_blocks.h"

#include <algorithm>
#include <numeric>

#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/layer/sharding.h"

namespace moecheck {
namespace {

constexpr int64_t kLeastRefinedBlock = 32;

// 0 if no block is split.
int64_t refined_block(std::span<const ExpertWidths> experts, int64_t ranks) {
  int64_t block = 0;
  for (const ExpertWidths& expert : experts) {
    if (!splits_blocks(expert, ranks)) continue;
    for (const int64_t size : {expert.weights.block_cols, expert.intermediate / ranks, expert.hidden})
      block = std::gcd(block, size);
  }
  return block;
}

// The routed experts', and then the shared one's.
std::vector<ExpertWidths> widths_of(const Problem& whole) {
  const LayerSpec& spec = layer_spec(whole);
  std::vector<ExpertWidths> widths{{spec.scheme.weights, spec.hidden, spec.intermediate}};
  if (const Tensor w2 = whole.find("shared_w2")) {
    const int64_t rows = whole.find("shared_w13").dim(0);
    widths.push_back({spec.shared_scheme.value().weights, w2.dim(0), rows / (spec.activation.gated ? 2 : 1)});
  }
  return widths;
}

void refine_expert(const std::string& prefix, int64_t from, int64_t to, TensorMap& tensors) {
  for (const std::string& name : {prefix + "w13", prefix + "w2"}) {
    Tensor& scales = tensors.at(name + "_scale");
    const int64_t rows = ceil_div(tensors.at(name).dim(0), to);
    const int64_t cols = ceil_div(tensors.at(name).dim(1), to);
    std::vector<float> finer(rows * cols);
    for (int64_t i = 0; i < rows * cols; ++i)
      finer[i] = scales.values<float>()[i / cols * to / from * scales.dim(1) + i % cols * to / from];
    scales = f32_tensor({rows, cols}, finer);
  }
}

Tensor pad_scales(const Tensor& scales, const ChannelCut& cut, const ChannelAxis& along) {
  const Tensor ones = f32_tensor(scales.shape(), std::vector(scales.size(), 1.0F));
  const std::vector<float> is_real = to_floats(cut_channels(ones, cut, along));
  Tensor padded = cut_channels(scales, cut, along);
  for (size_t i = 0; i < is_real.size(); ++i) {
    if (is_real[i] == 0) padded.mutable_values<float>()[i] = 1;
  }
  return padded;
}

void pad_expert(const std::string& prefix, const ChannelCut& cut, int64_t block, int64_t runs,
                TensorMap& tensors) {
  for (auto& [name, tensor] : tensors) {
    if (name == prefix + "w13" || name == prefix + "b13") tensor = cut_channels(tensor, cut, {.runs = runs});
    if (name == prefix + "w2") tensor = cut_channels(tensor, cut, {.axis = 1});
    if (name == prefix + "w13_scale") tensor = pad_scales(tensor, cut, {.per_entry = block, .runs = runs});
    if (name == prefix + "w2_scale") tensor = pad_scales(tensor, cut, {.axis = 1, .per_entry = block});
  }
}

int64_t padded_width(const ExpertWidths& expert, int64_t ranks) {
  return round_up(expert.intermediate, ranks * expert.weights.block_cols);
}

}  // namespace

bool splits_blocks(const ExpertWidths& expert, int64_t ranks) {
  const int64_t block = expert.weights.block_rows;
  return block > 1 && expert.intermediate % std::lcm(block, ranks) == 0 &&
         expert.intermediate / ranks % block != 0;
}

PartialBlocks usual_partial_blocks(std::span<const ExpertWidths> experts, int64_t ranks) {
  const int64_t block = refined_block(experts, ranks);
  if (block == 0) return PartialBlocks::None;
  return block >= kLeastRefinedBlock ? PartialBlocks::Refine : PartialBlocks::Pad;
}

PartialBlocks usual_partial_blocks(const Problem& whole, int64_t ranks) {
  return usual_partial_blocks(widths_of(whole), ranks);
}

void check_refinement(std::span<const ExpertWidths> experts, int64_t ranks) {
  if (usual_partial_blocks(experts, ranks) != PartialBlocks::Pad) return;
  refuse("at tp={} the blocks would be refined to {}, and the least is {}; use partial_blocks=pad", ranks,
         refined_block(experts, ranks), kLeastRefinedBlock);
}

Problem with_whole_blocks(Problem whole, int64_t ranks, PartialBlocks way) {
  if (way == PartialBlocks::None) return whole;
  const std::vector<ExpertWidths> widths = widths_of(whole);
  const bool refines = way == PartialBlocks::Refine;
  if (refines) check_refinement(widths, ranks);
  const int64_t finer = refined_block(widths, ranks);
  LayerSpec& spec = layer_spec(whole);
  const auto mend = [=, runs = spec.activation.gated ? 2 : 1](const ExpertWidths& expert,
                                                              const std::string& prefix, TensorMap tensors) {
    const int64_t block = expert.weights.block_cols;
    if (refines) {
      refine_expert(prefix, block, finer, tensors);
    } else {
      pad_expert(prefix, {expert.intermediate, 0, padded_width(expert, ranks)}, block, runs, tensors);
    }
    return tensors;
  };
  if (splits_blocks(widths.front(), ranks)) {
    const auto expert = [mend, routed = widths.front(), store = whole.experts](int64_t local) {
      return mend(routed, "", store->expert(local));
    };
    // Zeros stand in for an expert, whose own tensors may be costly to make.
    TensorMap blank;
    for (const auto& [name, type] : whole.experts->types()) blank[name] = Tensor(type.dtype, type.shape);
    whole.experts =
        computed_experts(whole.experts->count(), types_of(mend(widths.front(), "", blank)), expert);
    if (refines) spec.scheme = with_group_size(spec.scheme, finer);
    if (!refines) spec.intermediate = padded_width(widths.front(), ranks);
  }
  if (widths.size() > 1 && splits_blocks(widths.back(), ranks)) {
    whole.weights = mend(widths.back(), "shared_", std::move(whole.weights));
    if (refines) spec.shared_scheme = with_group_size(spec.shared_scheme.value(), finer);
  }
  return whole;
}

}  // namespace moecheck
