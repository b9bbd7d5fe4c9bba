// A layer's experts as its files hold them, behind the canonical names and layout of docs/ops.md.
#pragma once

#include <optional>

#include "cases/checkpoints/linear.h"
#include "cases/checkpoints/model_config.h"

namespace moecheck {

struct StoredExperts {
  std::shared_ptr<const ExpertStore> store;
  std::string_view scheme;  // one that has these weights
  std::string module;       // of one of the linears, for messages and exclusion lists
  // The largest over the experts, as fusing loaders take them. None unless every expert has both.
  std::optional<float> x_scale;
  std::optional<float> act_scale;
};

// `block` is the MoE block's name with its final dot. Every tensor is checked now, and no weight is read.
// `declared` says how to read integers and the size of FP8 blocks; all else is told by the tensors.
StoredExperts find_routed_experts(WeightFiles& files, const ModelConfig& config, const std::string& block,
                                  const LinearFormat& declared);
// A store of one.
StoredExperts find_shared_expert(WeightFiles& files, const ModelConfig& config, const std::string& block,
                                 const LinearFormat& declared);

// Finds experts that are stored together in one tensor. Returns nothing if the files have no such tensor.
std::optional<StoredExperts> find_fused_experts(WeightFiles& files, const ModelConfig& config,
                                                const std::string& block, const LinearFormat& declared);

struct Mlp {
  std::optional<Linear> gate;  // none if the expert is ungated, or if `up` has the rows of both
  Linear up;
  Linear down;

  const Linear& first() const { return gate ? *gate : up; }
};
// Refuses experts that one fused layer cannot hold.
StoredExperts store_mlps(std::vector<Mlp> mlps, bool gated);

// Two tensors of one type, the first above the second.
Tensor stack_rows(const Tensor& top, const Tensor& bottom);
// The width of the routed experts' input and output.
inline int64_t routed_hidden(const Model& model) { return model.latent > 0 ? model.latent : model.hidden; }
// The types of "w13" and "w2" with their scales.
TensorTypes expert_types(const Quantization& weights, int64_t hidden, int64_t intermediate, bool gated);

}  // namespace moecheck
