#include "reference/layer/sharding.h"

#include <algorithm>

#include "reference/core/error.h"

namespace moecheck {
namespace {

void check_rank(Rank rank, std::string_view kind) {
  if (rank.size < 1) refuse("{}_size must be at least 1, not {}", kind, rank.size);
  if (rank.index < 0 || rank.index >= rank.size) {
    refuse("{0}_rank {1} must be from 0 to {2}, for {0}_size {3}", kind, rank.index, rank.size - 1,
           rank.size);
  }
}

// Tensor parallelism for one expert, routed or shared: which of its tensors are cut, and along what.
class ExpertCutter {
 public:
  ExpertCutter(const Quantization& weights, int64_t channels, bool gated, Rank tp, const std::string& prefix)
      : tp_(tp), output_bias_(prefix + "b2") {
    if (tp.size == 1) return;
    check_size(weights, channels, tp.size, prefix.empty() ? "intermediate size" : "shared expert's width");
    cut_ = equal_cut(channels, tp);
    const int64_t runs = gated ? 2 : 1;
    axes_[prefix + "w13"] = axes_[prefix + "b13"] = {.runs = runs};
    axes_[prefix + "w2"] = {.axis = 1, .per_entry = weights.element->packed() ? 2 : 1};
    for (const char* suffix : {"_scale", "_zero"}) {
      if (weights.scaled() && !weights.per_tensor()) {
        axes_[prefix + "w13" + suffix] = {.per_entry = weights.block_rows, .runs = runs};
      }
      if (weights.blocked()) axes_[prefix + "w2" + suffix] = {.axis = 1, .per_entry = weights.block_cols};
    }
  }

  TensorMap cut(TensorMap tensors) const {
    for (auto& [name, tensor] : tensors) {
      if (axes_.contains(name)) tensor = cut_channels(tensor, cut_, axes_.at(name));
      if (name == output_bias_ && tp_.index > 0) tensor = Tensor(tensor.dtype(), tensor.shape());
    }
    return tensors;
  }

  TensorTypes cut(TensorTypes types) const {
    for (auto& [name, type] : types) {
      if (axes_.contains(name)) type.shape.at(axes_.at(name).axis) /= tp_.size;
    }
    return types;
  }

 private:
  static void check_size(const Quantization& weights, int64_t channels, int64_t ranks,
                         std::string_view what) {
    const int64_t block = weights.blocked() ? weights.block_cols : 1;
    if (channels % block == 0 && (channels / block) % ranks == 0) return;
    std::vector<std::string> sizes{"1"};
    for (int64_t size = 2; size <= std::min<int64_t>(channels, 64); ++size) {
      if (channels % (size * block) == 0) sizes.push_back(std::to_string(size));
    }
    const std::string cause = channels % ranks == 0 ? fmt::format("splits a scale block of {} in", block)
                                                    : std::string("does not divide");
    refuse("tp_size {} {} the {}, {}; use a tp_size of {}, or expert parallelism", ranks, cause, what,
           channels, join(sizes, ", "));
  }

  Rank tp_;
  std::string output_bias_;
  ChannelCut cut_;
  std::map<std::string, ChannelAxis> axes_;
};

class ShardedExperts final : public ExpertStore {
 public:
  ShardedExperts(std::shared_ptr<const ExpertStore> whole, const Tensor& expert_map, ExpertCutter cutter)
      : whole_(std::move(whole)), cutter_(std::move(cutter)) {
    // Both placements keep the experts in order.
    const std::span<const int32_t> local = expert_map.values<int32_t>();
    for (int64_t id = 0; id < std::ssize(local); ++id) {
      if (local[id] >= 0) held_.push_back(id);
    }
  }

  int64_t count() const override { return std::ssize(held_); }
  TensorTypes types() const override { return cutter_.cut(whole_->types()); }
  TensorMap expert(int64_t local_index) const override {
    return cutter_.cut(whole_->expert(held_.at(local_index)));
  }

 private:
  std::shared_ptr<const ExpertStore> whole_;
  ExpertCutter cutter_;
  std::vector<int64_t> held_;
};

void shard_shared_expert(LayerSpec& spec, Problem& shard) {
  const bool gated = spec.activation.gated;
  const int64_t width = require_tensor(shard.weights, "shared_w13").dim(0) / (gated ? 2 : 1);
  const ExpertCutter cutter(spec.shared_scheme->weights, width, gated, spec.tp, "shared_");
  if (spec.shared_fused || spec.ep.index == 0) {
    shard.weights = cutter.cut(std::move(shard.weights));
    return;
  }
  std::erase_if(shard.weights, [](const auto& entry) { return entry.first.starts_with("shared_"); });
  spec.shared_scheme.reset();
}

}  // namespace

Tensor make_expert_map(int64_t experts, Rank ep, Placement placement) {
  check_rank(ep, "ep");
  // The first ranks take one each of the experts that are left over.
  const int64_t share = experts / ep.size;
  const int64_t left_over = experts % ep.size;
  const int64_t count = share + (ep.index < left_over ? 1 : 0);
  const bool linear = placement == Placement::Linear;
  const int64_t first = linear ? ep.index * share + std::min(ep.index, left_over) : ep.index;

  Tensor map(DType::I32, {experts});
  const std::span<int32_t> local = map.mutable_values<int32_t>();
  std::ranges::fill(local, -1);
  for (int64_t i = 0; i < count; ++i) local[first + i * (linear ? 1 : ep.size)] = static_cast<int32_t>(i);
  return map;
}

ChannelCut equal_cut(int64_t channels, Rank tp, int64_t pad_to) {
  check_rank(tp, "tp");
  if (channels % tp.size != 0) refuse("tp_size {} must divide the intermediate size, {}", tp.size, channels);
  if (pad_to < 0 || pad_to > INT32_MAX) refuse("a shard cannot be padded to a multiple of {}", pad_to);
  const int64_t share = round_up(channels / tp.size, std::max<int64_t>(pad_to, 1));
  return {channels, tp.index * share, share};
}

ChannelCut whole_group_cut(int64_t channels, Rank tp, int64_t group) {
  check_rank(tp, "tp");
  if (group < 1 || channels % group != 0 || tp.size > channels) {
    refuse("{} channels cannot go to {} ranks in whole groups of {}", channels, tp.size, group);
  }
  const int64_t share = group * ceil_div(channels / group, tp.size);
  const int64_t begin = std::min(channels, tp.index * share);
  return {channels, begin, std::min(share, channels - begin)};
}

Tensor cut_channels(const Tensor& tensor, const ChannelCut& cut, const ChannelAxis& along) {
  if (along.per_entry < 1 || cut.begin % along.per_entry != 0 || cut.count % along.per_entry != 0) {
    refuse(
        "a shard of {} channels splits a block of {}; use a tp_size that leaves whole blocks, or pad the "
        "shard",
        cut.count, along.per_entry);
  }
  const auto entries = [&](int64_t channels) { return ceil_div(channels, along.per_entry) * along.entries; };
  const int64_t total = entries(cut.total);
  const int64_t begin = entries(cut.begin);
  const int64_t count = entries(cut.count);
  if (tensor.dim(along.axis) != along.runs * total) {
    refuse("axis {} of a tensor of shape {} must have {} entries for {} channels", along.axis,
           to_string(tensor.shape()), along.runs * total, cut.total);
  }

  Shape shape = tensor.shape();
  const auto axis = shape.begin() + (along.axis < 0 ? along.axis + tensor.rank() : along.axis);
  const int64_t runs = element_count({shape.begin(), axis}) * along.runs;
  const size_t entry_bytes = element_count({axis + 1, shape.end()}) * byte_width(tensor.dtype());
  *axis = along.runs * count;
  Tensor part(tensor.dtype(), shape);
  const int64_t present = std::min(count, total - begin);
  for (int64_t run = 0; run < runs && present > 0; ++run) {
    std::ranges::copy(tensor.bytes().subspan((run * total + begin) * entry_bytes, present * entry_bytes),
                      part.mutable_bytes().subspan(run * count * entry_bytes).begin());
  }
  return part;
}

Problem shard_layer(const Problem& whole, Rank tp, Rank ep, Placement placement) {
  check_rank(tp, "tp");
  check_rank(ep, "ep");
  if (tp.size == 1 && ep.size == 1) return whole;
  LayerSpec spec = layer_spec(whole);
  if (spec.tp.size > 1 || spec.ep.size > 1 || whole.find("expert_map")) {
    refuse("this layer is already one rank's part; shard the whole layer instead");
  }
  const int64_t experts = spec.physical_experts();
  if (ep.size > experts) refuse("ep_size {} must not exceed the {} experts", ep.size, experts);

  Problem shard = whole;
  const Tensor expert_map = make_expert_map(experts, ep, placement);
  if (ep.size > 1) shard.weights["expert_map"] = expert_map;
  shard.experts = std::make_shared<ShardedExperts>(
      whole.experts, expert_map,
      ExpertCutter(spec.scheme.weights, spec.intermediate, spec.activation.gated, tp, ""));
  spec.tp = tp;
  spec.ep = ep;
  spec.intermediate /= tp.size;
  check_options(spec);
  if (spec.shared_scheme) shard_shared_expert(spec, shard);

  shard.op = spec;
  return shard;
}

}  // namespace moecheck
