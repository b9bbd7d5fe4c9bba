#include "harness/identify/probe.h"

#include <fmt/core.h>

#include <algorithm>

#include "reference/formats/convert.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

class RepeatedExperts : public ExpertStore {
 public:
  RepeatedExperts(std::vector<TensorMap> experts, int64_t count)
      : experts_(std::move(experts)), count_(count) {}

  int64_t count() const override { return count_; }
  TensorTypes types() const override { return types_of(experts_.front()); }
  TensorMap expert(int64_t local_index) const override { return experts_[local_index % experts_.size()]; }

 private:
  std::vector<TensorMap> experts_;
  int64_t count_;
};

// One route for each slot. An idle one has the lowest free id, or none.
std::vector<ProbeRoute> fill_slots(std::vector<ProbeRoute> routes, const CaseLine& line, bool idle_routes) {
  // Without a sum, a weight of 0 would show the sign of each zero, which no profile states.
  const float idle_weight = line.unsummed ? 1 : 0;
  for (int32_t id = 0; std::ssize(routes) < line.top_k(); ++id) {
    if (std::ranges::count(routes, id, &ProbeRoute::expert) == 0)
      routes.insert(routes.end() - 1, {idle_routes ? id : -1, idle_weight});
  }
  return routes;
}

uint64_t hash_tensors(const TensorMap& tensors, uint64_t hash) {
  for (const auto& [name, tensor] : tensors) {
    const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size());
    hash = Random(hash).bits(static_cast<int64_t>(std::hash<std::string_view>()(bytes)));
  }
  return hash;
}

}  // namespace

std::shared_ptr<const ExpertStore> repeated_experts(std::vector<TensorMap> experts, int64_t count) {
  return std::make_shared<RepeatedExperts>(std::move(experts), count);
}

Probe with_token(const Probe& probe, int64_t token) {
  return {probe.kind,      probe.experts,         probe.x_scale,
          probe.act_scale, {probe.tokens[token]}, probe.shared_expert};
}

ProbeLayer::ProbeLayer(const CaseLine& line) : line_(line), base_(generate(line).problem) {}

TensorMap ProbeLayer::expert(const WeightDraft& w13, const WeightDraft& w2) const {
  const TensorTypes types = base_.experts->types();
  TensorMap tensors;
  w13.write("w13", types, tensors);
  w2.write("w2", types, tensors);
  return tensors;
}

float ProbeLayer::static_scale(float amax, float significand) const {
  const Quantization& activations = scheme().activations;
  const float block_scale = activations.global_scale ? 256 : 1;
  return power_of_two_above(amax / (max_value(*activations.element) * block_scale)) * significand;
}

Problem ProbeLayer::weights_of(const Probe& probe) const {
  Problem problem{base_.op, {}, base_.weights, repeated_experts(probe.experts, line_.experts)};
  for (auto& [name, tensor] : problem.weights) {
    if (!probe.shared_expert && name.starts_with("shared_w2"))
      tensor = Tensor(tensor.dtype(), tensor.shape());
  }
  if (line_.static_scales) {
    problem.weights["x_scale"] = f32_tensor({1}, {&probe.x_scale, 1});
    problem.weights["act_scale"] = f32_tensor({1}, {&probe.act_scale, 1});
  }
  return problem;
}

TensorMap ProbeLayer::inputs_of(std::span<const ProbeToken> tokens, int64_t count, bool idle_routes) const {
  std::vector<float> x;
  std::vector<int32_t> ids;
  std::vector<float> weights;
  for (int64_t i = 0; i < count; ++i) {
    const ProbeToken& token = tokens[i % tokens.size()];
    x.insert(x.end(), token.x.begin(), token.x.end());
    for (const ProbeRoute& route : fill_slots(token.routes, line_, idle_routes)) {
      ids.push_back(route.expert);
      weights.push_back(route.weight);
    }
  }
  const Shape routes{count, line_.top_k()};
  return {{"x", encode_all(*scheme().dtype, {count, line_.hidden}, x)},
          {"topk_ids", line_.int64_ids ? Tensor::from_values(DType::I64, routes,
                                                             std::vector<int64_t>(ids.begin(), ids.end()))
                                       : Tensor::from_values(DType::I32, routes, ids)},
          {"topk_weights", f32_tensor(routes, weights)}};
}

std::vector<std::span<const ProbeToken>> ProbeLayer::batches(const Probe& probe) const {
  std::vector<std::span<const ProbeToken>> result;
  const int64_t count = std::ssize(probe.tokens);
  for (int64_t first = 0; first < count; first += line_.tokens)
    result.push_back(std::span(probe.tokens).subspan(first, std::min(line_.tokens, count - first)));
  return result;
}

std::vector<Problem> ProbeLayer::models(const Probe& probe) const {
  const bool idle_routes_matter = line_.weight_on != WeightOn::Output || line_.unsummed ||
                                  (has_dynamic_tensor_scale() && probe.experts.size() > 1);
  std::vector<Problem> result;
  for (const std::span<const ProbeToken> batch : batches(probe)) {
    result.push_back(weights_of(probe));
    result.back().inputs = inputs_of(batch, std::ssize(batch), idle_routes_matter);
  }
  return result;
}

std::vector<Case> ProbeLayer::calls(const Probe& probe) const {
  Case call{.line = fmt::format("{} (probe: {})", to_string(line_), kProbeKindNames.name(probe.kind)),
            .problem = weights_of(probe)};
  uint64_t hash = hash_tensors(call.problem.weights, 0);
  for (const TensorMap& expert : probe.experts) hash = hash_tensors(expert, hash);
  call.weights_id = fmt::format("{} probe {:016x}", to_string(line_), hash);
  std::vector<Case> result;
  for (const std::span<const ProbeToken> batch : batches(probe)) {
    result.push_back(call);
    result.back().problem.inputs = inputs_of(batch, line_.tokens, true);
  }
  return result;
}

std::vector<float> ProbeLayer::predict(const Probe& probe, const Profile& profile) const {
  std::vector<float> outputs;
  for (const Problem& model : models(probe)) {
    const std::vector<float> batch = to_floats(run_layer(model, profile).at("out"));
    outputs.insert(outputs.end(), batch.begin(), batch.end());
  }
  return outputs;
}

}  // namespace moecheck
