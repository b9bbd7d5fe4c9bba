#include "harness/bench/rank_work.h"

#include <algorithm>
#include <map>

#include "cases/rank_split.h"
#include "harness/judge/judge.h"
#include "reference/formats/matrix.h"
#include "reference/layer/sender.h"
#include "reference/ops/problem.h"

namespace moecheck {
namespace {

// What a rank does for the routes that reach it, and what crosses its link.
struct RankTraffic {
  double routes = 0;
  double experts = 0;
  double sent = 0;
  double received = 0;
};

// A token goes once to each other rank that serves it, in FP8 or as the experts take it, and one sum comes
// back.
std::vector<RankTraffic> count_traffic(const Problem& whole, const LayerSpec& spec, const Tensor& ids) {
  const Quantization sent =
      spec.dispatch == Dispatch::Fp8 ? dispatch_quantizer({}).quantization : spec.scheme.activations;
  TensorTypes token_types = activation_types("x", sent, 1, spec.hidden);
  std::erase_if(token_types, [](const auto& entry) { return entry.second.shape.size() < 2; });
  const double token_bytes = byte_size(token_types);
  const double result_bytes = byte_size({{"out", {spec.scheme.dtype->storage, {spec.hidden}}}});

  const ExpertLocator locator(spec, whole, ids.dim(0));
  const std::vector<TokenRange> ranges = token_ranges(whole);
  std::vector<RankTraffic> traffic(ranges.size());
  std::vector<bool> used(spec.physical_experts());
  for (int64_t home = 0; home < std::ssize(ranges); ++home) {
    for (int64_t token = ranges[home].begin; token < ranges[home].end; ++token) {
      std::map<int64_t, double> routes_by_rank;
      for (const int32_t id : ids.values<int32_t>().subspan(token * spec.top_k, spec.top_k)) {
        if (id < 0 || id >= spec.experts) continue;
        const int64_t physical = locator.physical(token, id);
        ++routes_by_rank[locator.rank(physical)];
        if (!used[physical]) ++traffic[locator.rank(physical)].experts;
        used[physical] = true;
      }
      for (const auto& [rank, routes] : routes_by_rank) {
        traffic[rank].routes += routes;
        if (rank == home) continue;
        const double returned = result_bytes * (spec.unsummed ? routes : 1);
        traffic[home].sent += token_bytes;
        traffic[rank].received += token_bytes;
        traffic[rank].sent += returned;
        traffic[home].received += returned;
      }
    }
  }
  return traffic;
}

}  // namespace

Work count_work_of_ranks(const Problem& whole, const TensorMap& outputs) {
  const LayerSpec& spec = layer_spec(whole);
  const std::vector<RankTraffic> traffic = count_traffic(whole, spec, routing_behind(whole, outputs).ids);
  const double route_flops = 2 * spec.route_products();
  Work most;
  for (int64_t rank = 0; rank < std::ssize(traffic); ++rank) {
    // With no expert of its own, what is left is the work on its own tokens: router and shared expert.
    Problem own = judged_on_rank({.problem = whole}, rank).problem;
    own.weights["expert_map"] = Tensor::from_values(DType::I32, {spec.physical_experts()},
                                                    std::vector<int32_t>(spec.physical_experts(), -1));
    const Work at_home = count_work(own, outputs_of_rank(whole, outputs, rank));
    const RankTraffic& served = traffic[rank];
    most.flops = std::max(most.flops, at_home.flops + served.routes * route_flops);
    most.bytes = std::max(most.bytes, at_home.bytes + served.experts * byte_size(whole.experts->types()));
    most.link_bytes = std::max({most.link_bytes, served.sent, served.received});
    most.number_types = at_home.number_types;
  }
  return most;
}

}  // namespace moecheck
