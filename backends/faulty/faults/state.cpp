// Faults that depend on earlier calls, on timing or on streams.
#include <utility>

#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {
namespace {

constexpr size_t kMostCachedWeights = 4;

// A gated layer's rows are shuffled in another way than an ungated one's. The wrong shuffle is modelled by
// its effect.
void shuffle_as_cached(Call& call) {
  if (call.surroundings.caches == nullptr) return;
  const Shape shape = call.problem.experts->types().at("w13").shape;
  const auto [cached, is_new] =
      call.surroundings.caches->gated_by_shape.try_emplace({call.scheme.name, shape}, call.activation.gated);
  if (cached->second == call.activation.gated) return;
  change_experts(call.problem, [](const std::string& name, Tensor& stacked) {
    if (name != "w13") return;
    for (int64_t expert = 0; expert < stacked.dim(0); ++expert) {
      const std::span<std::byte> bytes = stacked[expert].mutable_bytes();
      std::ranges::rotate(bytes, bytes.begin() + std::ssize(stacked[expert][0].bytes()));
    }
  });
}

// Other weights at the same address are told apart by their shapes, and by nothing else.
void use_cached_weights(Call& call) {
  Caches* caches = call.surroundings.caches;
  if (caches == nullptr || call.problem.experts->count() == 0) return;
  const TensorMap given = stack_experts(*call.problem.experts);
  const std::byte* address = call.problem.experts->expert(0).at("w13").bytes().data();
  if (caches->experts_by_address.size() > kMostCachedWeights) caches->experts_by_address.clear();
  TensorMap& cached = caches->experts_by_address[address];
  if (types_of(cached) != types_of(given)) {
    cached.clear();
    for (const auto& [name, tensor] : given) cached[name] = tensor.clone();
  }
  call.problem.experts = stacked_experts(cached);
}

// In so many calls of a hundred, one token's first route is added before it has been written.
template <uint64_t kPercent>
void lose_a_race(const Call& call, const TokenSum& sum) {
  // Other data loses other calls.
  const uint64_t start = std::to_integer<uint8_t>(call.problem.find("x").bytes().front()) * uint64_t{1000};
  uint64_t draw = (start + call.surroundings.earlier_calls + 1) * 0x9E3779B97F4A7C15;
  draw = (draw ^ draw >> 31U) * 0xBF58476D1CE4E5B9 >> 16U;
  if (draw % 100 < kPercent && std::cmp_equal(draw / 100 % call.tokens, sum.token)) sum.slots.front() = {};
}

}  // namespace

std::vector<Fault> state_faults() {
  return {
      {.name = "shuffle-cached-by-shape",
       .description = "the shuffle of W13's rows is cached by its shape alone",
       .applies = [](const Call& c) { return c.is_layer(); },
       .configure = shuffle_as_cached,
       .remembers = true,
       .repeatable = false,
       .culprit = Culprit::EarlierCalls},
      {.name = "weights-cached-by-address",
       .description = "repacked weights are cached by their address",
       .applies = [](const Call& c) { return c.is_layer(); },
       .configure = use_cached_weights,
       .remembers = true,
       .repeatable = false},
      {.name = "combine-race",
       .description = "past 256 tokens, one call in ten sums a route that is not yet written",
       .applies = [](const Call& c) { return c.is_layer() && c.tokens > 256; },
       .sum = lose_a_race<10>,
       .repeatable = false,
       .culprit = Culprit::Intermittent},
      {.name = "large-batch-race",
       .description = "from 2,048 tokens on, 15% of calls lose a route",
       .applies = [](const Call& c) { return c.is_layer() && c.tokens >= 2048; },
       .sum = lose_a_race<15>,
       .repeatable = false,
       .culprit = Culprit::Intermittent},
      {.name = "default-stream",
       .description = "the work is queued on the default stream, not on the given one",
       .applies = [](const Call& c) { return c.is_layer(); },
       .on_default_stream = true,
       .repeatable = false},
  };
}

}  // namespace moecheck::faulty
