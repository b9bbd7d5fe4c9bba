// Which rows go to which expert, and that expert's matrices: what every pass over a layer starts from.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "reference/formats/matrix.h"
#include "reference/layer/places.h"
#include "reference/ops/problem.h"

namespace moecheck {

inline constexpr int64_t kSharedExpert = -1;
inline constexpr int64_t kZeroExperts = -2;

// The routes that one expert serves, in ascending order of token and slot.
struct ExpertRoutes {
  int64_t id = 0;     // global, and logical; the shared expert's is the number of routed experts
  int64_t local = 0;  // in the ExpertStore, kSharedExpert or kZeroExperts
  std::vector<int64_t> tokens;
  std::vector<int64_t> slots;  // the shared expert's is top_k
  std::vector<float> weights;  // the shared expert's is 1, or its gate
  int64_t rank = kNoRank;      // that holds a routed expert of a collective layer

  // Only under stream-K: each route's place among all of this expert's in the call, and every expert's count
  // of those, by id.
  std::vector<int64_t> places;
  std::shared_ptr<const std::map<int64_t, int64_t>> loads;

  bool shared() const { return local == kSharedExpert; }
  int64_t size() const { return std::ssize(tokens); }
};

// The problem's given routing, or the reference router's.
Routing layer_routing(const LayerSpec& spec, const Problem& problem);

// The experts of this rank that `tokens` use, by ascending id, and so the shared expert last.
std::vector<ExpertRoutes> plan_routes(const LayerSpec& spec, const Problem& problem, const Routing& routing,
                                      std::span<const int64_t> tokens);

// The slots of `tokens` that name any of the zero experts, if this rank runs those. Each adds x times its
// weight.
ExpertRoutes zero_routes(const LayerSpec& spec, const Routing& routing, std::span<const int64_t> tokens);

struct Expert {
  Matrix w13;
  Matrix w2;
  std::vector<float> b13;  // empty without biases
  std::vector<float> b2;

  double products() const { return static_cast<double>(w13.rows * w13.cols + w2.rows * w2.cols); }
};

// Whether they are those of a shared expert that has a kernel, and per-tensor scales, of its own.
inline bool is_separate(const LayerSpec& spec, const ExpertRoutes& routes) {
  return routes.shared() && !spec.shared_fused;
}

// Routes in the same group share any dynamic per-tensor scale. The groups count up from 0.
inline size_t scale_group(const LayerSpec& spec, const ExpertRoutes& routes) {
  if (is_separate(spec, routes)) return 0;
  return spec.rank_scales() == RankScales::Own ? 1 + routes.rank : 1;
}
inline size_t scale_groups(const LayerSpec& spec) {
  return spec.rank_scales() == RankScales::Own ? 1 + spec.collective->ranks : 2;
}

Expert load_expert(const LayerSpec& spec, const Problem& problem, int64_t local);
// Reads an expert from its own tensors, or the shared expert from the layer's.
Expert read_expert(const LayerSpec& spec, const TensorMap& tensors, bool shared = false);

}  // namespace moecheck
