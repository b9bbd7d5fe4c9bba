#include "reference/layouts/routing_buffers.h"

#include <algorithm>
#include <limits>
#include <map>
#include <vector>

#include "reference/core/error.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

constexpr int kTokenBits = 24;  // of an entry in AITER's sorted ids
constexpr int64_t kLargestIndex = std::numeric_limits<int32_t>::max();

Tensor i32_tensor(Shape shape, const std::vector<int64_t>& values) {
  Tensor tensor = Tensor::uninitialized(DType::I32, std::move(shape));
  std::ranges::transform(values, tensor.mutable_values<int32_t>().begin(),
                         [](int64_t value) { return static_cast<int32_t>(value); });
  return tensor;
}

Tensor i32_list(const std::vector<int64_t>& values) { return i32_tensor({std::ssize(values)}, values); }

void require_range(std::string_view what, int64_t value, int64_t lowest, int64_t highest) {
  if (value < lowest || value > highest)
    refuse("{} must be from {} to {}, not {}", what, lowest, highest, value);
}

std::vector<int64_t> read_ids(const Tensor& ids) {
  if (ids.rank() != 2) refuse("expert ids must be [tokens, top_k], not {}", to_string(ids.shape()));
  require_range("the number of routes", ids.size(), 0, kLargestIndex);
  return to_integers(ids);
}

std::vector<float> read_weights(const RouteTensors& routes) {
  if (routes.weights.shape() != routes.ids.shape()) {
    refuse("routing weights are {}, but the ids are {}", to_string(routes.weights.shape()),
           to_string(routes.ids.shape()));
  }
  return to_floats(routes.weights);
}

std::vector<int64_t> read_per_expert(std::string_view name, const Tensor& tensor, int64_t experts) {
  if (tensor.size() != experts)
    refuse("{} has {} entries, but there are {} experts", name, tensor.size(), experts);
  return to_integers(tensor);
}

// The flat routes of each expert that has any.
using RouteGroups = std::map<int64_t, std::vector<int64_t>>;

RouteGroups group_routes(const Tensor& ids, int64_t lowest_id, int64_t experts, int64_t block) {
  require_range("the number of experts", experts, 1, kLargestIndex);
  require_range("the block size", block, 1, 1 << 16);
  RouteGroups groups;
  int64_t route = 0;
  for (const int64_t id : read_ids(ids)) {
    require_range("an expert id", id, lowest_id, experts - 1);
    groups[id].push_back(route++);
  }
  return groups;
}

struct PaddedRoutes {
  std::vector<int64_t> routes;
  std::vector<int64_t> block_experts;
};

PaddedRoutes pad_groups(const RouteGroups& groups, int64_t block, int64_t padding) {
  PaddedRoutes padded;
  for (const auto& [expert, routes] : groups) {
    padded.routes.insert(padded.routes.end(), routes.begin(), routes.end());
    padded.routes.resize(round_up(std::ssize(padded.routes), block), padding);
    padded.block_experts.resize(padded.routes.size() / block, expert);
  }
  return padded;
}

// The expert of each sorted entry.
std::vector<int64_t> entry_experts(const SortedRoutes& sorted) {
  const std::vector<int64_t> blocks = to_integers(sorted.block_experts);
  const int64_t entries = sorted.ids.size();
  if (blocks.empty() ? entries != 0 : entries % std::ssize(blocks) != 0) {
    refuse("{} sorted routes do not make {} equal blocks", entries, blocks.size());
  }
  std::vector<int64_t> experts(entries);
  for (int64_t i = 0; i < entries; ++i) experts[i] = blocks[i / (entries / std::ssize(blocks))];
  return experts;
}

int64_t experts_per_rank(int64_t experts, int64_t ep_size) {
  require_range("the number of experts", experts, 1, kLargestIndex / 2);
  require_range("ep_size", ep_size, 1, experts);
  if (experts % ep_size != 0)
    refuse("a fused shared expert needs an ep_size that divides {} experts, not {}", experts, ep_size);
  return experts / ep_size;
}

}  // namespace

Tensor pack_topk(const RouteTensors& routes, TopkPacking packing) {
  std::vector<int64_t> words = read_ids(routes.ids);
  const std::vector<float> weights = read_weights(routes);
  for (size_t i = 0; i < words.size(); ++i) {
    const int64_t id = words[i];
    require_range("a packed expert id", id, std::numeric_limits<int16_t>::min(),
                  std::numeric_limits<int16_t>::max());
    const uint32_t weight = encode(kBf16, weights[i]);
    if (packing == TopkPacking::Masked) {
      words[i] = id << 16 | weight;
    } else {
      words[i] = id < 0 ? 0 : id << 16 | static_cast<int16_t>(weight);
    }
  }
  return i32_tensor(routes.ids.shape(), words);
}

RouteTensors unpack_topk(const Tensor& packed) {
  std::vector<int64_t> ids = read_ids(packed);
  std::vector<float> weights(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    weights[i] = decode(kBf16, ids[i] & 0xFFFF);
    ids[i] = static_cast<int16_t>(ids[i] >> 16);
  }
  return {i32_tensor(packed.shape(), ids), f32_tensor(packed.shape(), weights)};
}

SortedRoutes vllm_align_routes(const Tensor& ids, int64_t experts, int64_t block, const Tensor& expert_map) {
  PaddedRoutes padded = pad_groups(group_routes(ids, 0, experts, block), block, ids.size());
  if (expert_map) {
    const std::vector<int64_t> local = read_per_expert("expert_map", expert_map, experts);
    for (int64_t& expert : padded.block_experts) expert = local[expert];
  }
  return {i32_list(padded.routes), {}, i32_list(padded.block_experts), ids.size() + experts * (block - 1)};
}

SortedRoutes sglang_align_routes(const Tensor& ids, int64_t experts, int64_t block) {
  const PaddedRoutes padded = pad_groups(group_routes(ids, -1, experts, block), block, ids.size());
  return {i32_list(padded.routes),
          {},
          i32_list(padded.block_experts),
          ids.size() + std::min(ids.size(), experts + 1) * (block - 1)};
}

Tensor unalign_routes(const SortedRoutes& sorted, int64_t tokens, int64_t top_k) {
  std::vector<int64_t> ids(element_count({tokens, top_k}), -1);
  const std::vector<int64_t> routes = to_integers(sorted.ids);
  const std::vector<int64_t> experts = entry_experts(sorted);
  for (size_t i = 0; i < routes.size(); ++i) {
    require_range("a sorted route", routes[i], 0, std::ssize(ids));
    if (routes[i] < std::ssize(ids)) ids[routes[i]] = experts[i];
  }
  return i32_tensor({tokens, top_k}, ids);
}

SortedRoutes aiter_sort_routes(const RouteTensors& routes, int64_t experts, int64_t block,
                               const Tensor& expert_mask) {
  RouteGroups groups = group_routes(routes.ids, 0, experts, block);
  const std::vector<float> weights = read_weights(routes);
  const int64_t tokens = routes.ids.dim(0);
  const int64_t top_k = routes.ids.dim(1);
  require_range("AITER's token count", tokens, 0, (1 << kTokenBits) - 1);
  require_range("AITER's top_k", top_k, 1, 255);
  const std::vector<int64_t> mask =
      expert_mask ? read_per_expert("expert_mask", expert_mask, experts) : std::vector<int64_t>();
  RouteGroups held;
  for (auto& [expert, group] : groups) {
    if (expert_mask && mask[expert] == 0) continue;
    const auto repeat =
        std::ranges::adjacent_find(group, {}, [top_k](int64_t route) { return route / top_k; });
    if (repeat != group.end()) {
      refuse("AITER's sorting takes an expert once for each token, but token {} has expert {} twice",
             *repeat / top_k, expert);
    }
    held[expert - (expert_mask ? std::count(mask.begin(), mask.begin() + expert, 0) : 0)] = std::move(group);
  }
  PaddedRoutes padded = pad_groups(held, block, -1);
  std::vector<float> sorted_weights;
  for (int64_t& entry : padded.routes) {
    sorted_weights.push_back(entry < 0 ? 0.0F : weights[entry]);
    entry = entry < 0 ? top_k << kTokenBits | tokens : (entry % top_k) << kTokenBits | entry / top_k;
  }
  return {i32_list(padded.routes), f32_tensor({std::ssize(sorted_weights)}, sorted_weights),
          i32_list(padded.block_experts), tokens * top_k + experts * block - top_k};
}

RouteTensors aiter_unsort_routes(const SortedRoutes& sorted, int64_t tokens, int64_t top_k) {
  std::vector<int64_t> ids(element_count({tokens, top_k}), -1);
  std::vector<float> weights(ids.size());
  const std::vector<int64_t> entries = to_integers(sorted.ids);
  const std::vector<float> sorted_weights = read_weights({sorted.ids, sorted.weights});
  const std::vector<int64_t> experts = entry_experts(sorted);
  for (size_t i = 0; i < entries.size(); ++i) {
    const int64_t token = entries[i] & ((1 << kTokenBits) - 1);
    const int64_t slot = (entries[i] >> kTokenBits) & 0xFF;
    if (token >= tokens) continue;
    require_range("a sorted route's slot", slot, 0, top_k - 1);
    ids[token * top_k + slot] = experts[i];
    weights[token * top_k + slot] = sorted_weights[i];
  }
  return {i32_tensor({tokens, top_k}, ids), f32_tensor({tokens, top_k}, weights)};
}

AiterPlacement aiter_placement(const Tensor& expert_map, int64_t shared_experts) {
  require_range("the number of shared experts", shared_experts, 0, 255);
  std::vector<int64_t> map = to_integers(expert_map);
  std::vector<int64_t> mask;
  int64_t held = 0;
  for (const int64_t local : map) {
    if (local >= 0 && local != held++)
      refuse("an expert mask can only express local experts in their global order");
    mask.push_back(local >= 0 ? 1 : 0);
  }
  for (int64_t shared = 0; shared < shared_experts; ++shared) map.push_back(held + shared);
  mask.resize(map.size(), 1);
  mask.push_back(0);
  return {i32_list(map), i32_list(mask), held};
}

RouteTensors append_shared_expert(const RouteTensors& routes, int64_t experts, int64_t ep_size,
                                  int64_t ep_rank) {
  const int64_t local = experts_per_rank(experts, ep_size);
  require_range("ep_rank", ep_rank, 0, ep_size - 1);
  const std::vector<int64_t> old_ids = read_ids(routes.ids);
  const std::vector<float> old_weights = read_weights(routes);
  const int64_t top_k = routes.ids.dim(1);
  const Shape shape{routes.ids.dim(0), top_k + 1};
  std::vector<int64_t> ids(element_count(shape), ep_rank * (local + 1) + local);
  std::vector<float> weights(ids.size(), 1.0F);
  for (int64_t route = 0; route < std::ssize(old_ids); ++route) {
    const int64_t id = old_ids[route];
    require_range("an expert id", id, -kLargestIndex, experts - 1);
    ids[route + route / top_k] = id >= 0 ? id + id / local : id;
    weights[route + route / top_k] = old_weights[route];
  }
  return {i32_tensor(shape, ids), f32_tensor(shape, weights)};
}

RouteTensors remove_shared_expert(const RouteTensors& routes, int64_t experts, int64_t ep_size) {
  const int64_t local = experts_per_rank(experts, ep_size);
  const std::vector<int64_t> old_ids = read_ids(routes.ids);
  const std::vector<float> old_weights = read_weights(routes);
  const int64_t top_k = routes.ids.dim(1) - 1;
  const Shape shape{routes.ids.dim(0), top_k};
  std::vector<int64_t> ids(element_count(shape));
  std::vector<float> weights(ids.size());
  for (int64_t route = 0; route < std::ssize(ids); ++route) {
    const int64_t id = old_ids[route + route / top_k];
    ids[route] = id >= 0 ? id - id / (local + 1) : id;
    weights[route] = old_weights[route + route / top_k];
  }
  return {i32_tensor(shape, ids), f32_tensor(shape, weights)};
}

}  // namespace moecheck
