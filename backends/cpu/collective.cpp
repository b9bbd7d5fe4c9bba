#include "collective.h"

#include <algorithm>

#include "layer.h"
#include "token_steps.h"

namespace cpu_backend {
namespace {

std::vector<int> ranks_of_experts(const Call& call, int64_t ranks) {
  const int64_t experts = moecheck_int(&call, "experts", 0);
  const bool round_robin = choice(call, "placement", {"linear", "round_robin"}) == 1;
  std::vector<int> owners(experts);
  for (int64_t id = 0; id < experts; ++id) owners[id] = static_cast<int>(id % ranks);
  // In a row, each rank has as many as if they were dealt in turn.
  if (!round_robin) std::ranges::sort(owners);
  return owners;
}

// For each rank, the tokens that have a route to it.
std::vector<std::vector<int64_t>> tokens_for_ranks(const Call& call, const Choices& choices, int ranks) {
  const std::vector<int> owners = ranks_of_experts(call, ranks);
  std::vector<std::vector<int64_t>> tokens(ranks);
  for (int64_t position = 0; position < std::ssize(choices.ids); ++position) {
    if (choices.ids[position] < 0 || choices.ids[position] >= std::ssize(owners)) continue;
    std::vector<int64_t>& bound = tokens[owners[choices.ids[position]]];
    const int64_t token = position / choices.slots;
    if (bound.empty() || bound.back() != token) bound.push_back(token);
  }
  return tokens;
}

template <typename T>
std::vector<T> rows_at(const T* values, int64_t stride, int64_t width, const std::vector<int64_t>& rows) {
  std::vector<T> picked(rows.size() * width);
  for (int64_t i = 0; i < std::ssize(rows); ++i)
    std::copy_n(values + rows[i] * stride, width, &picked[i * width]);
  return picked;
}

struct Arrivals {
  Rows x;
  Choices choices;
};

Arrivals dispatch(const World& world, const Traffic& traffic, const Rows& x, Type dtype,
                  const Choices& choices, const std::vector<int64_t>& outgoing) {
  const int64_t hidden = x.width;
  std::vector<uint16_t> own(x.values.size());
  store(dtype, x.values, own.data(), 0);
  const int64_t slots = choices.slots;
  const std::vector<uint16_t> codes =
      world.all_to_all(traffic, rows_at(own.data(), hidden, hidden, outgoing), hidden);
  Arrivals arrivals{Rows(std::ssize(codes) / hidden, hidden), {slots}};
  load(dtype, codes.data(), 0, arrivals.x.values);
  arrivals.choices.ids =
      world.all_to_all(traffic, rows_at(choices.ids.data(), slots, slots, outgoing), slots);
  arrivals.choices.weights =
      world.all_to_all(traffic, rows_at(choices.weights.data(), slots, slots, outgoing), slots);
  return arrivals;
}

}  // namespace

void run_collective_layer(const Call& call, const World& world) {
  const DLTensor& x = required_input(call, "x");
  const Choices choices = layer_choices(call);
  std::vector<int64_t> outgoing;
  std::vector<int> counts;
  for (const std::vector<int64_t>& tokens : tokens_for_ranks(call, choices, world.size())) {
    outgoing.insert(outgoing.end(), tokens.begin(), tokens.end());
    counts.push_back(static_cast<int>(tokens.size()));
  }
  // A rank past its capacity says so in place of its counts, so that none is left waiting for it.
  const bool over = is_past_capacity(call);
  const Traffic traffic = world.announce(over ? std::vector(world.size(), -1) : counts);
  if (std::ranges::count(traffic.received, -1) > 0)
    throw std::runtime_error("a rank brings more tokens than the capacity");
  Arrivals arrivals = dispatch(world, traffic, routed_inputs(call), float_type(x), choices, outgoing);
  moecheck_mark(&call, "dispatch");

  const Rows served = layer_sums(call, std::move(arrivals.x), std::move(arrivals.choices), Serves::Routed);
  const Rows shared = layer_sums(call, load_rows(x), choices, Serves::Shared);
  const bool shared_last = adds_shared_last(call);
  Rows sums = shared_last ? Rows(shared.count, served.width) : shared;

  // The ranks' fp32 sums are added in their order, so a rerun gives the same bits.
  const int64_t width = served.width * (moecheck_int(&call, "unsummed", 0) != 0 ? choices.slots : 1);
  const std::vector<float> returned = world.all_to_all(traffic.reversed(), served.values, width);
  for (int64_t i = 0; i < std::ssize(outgoing); ++i) {
    for (int64_t c = 0; c < width; ++c) sums.values[outgoing[i] * width + c] += returned[i * width + c];
  }
  sums = finish_routed(call, std::move(sums));
  if (shared_last) add_rows(shared, sums);
  add_zero_experts(call, choices, sums);
  store_values(&required_output(call, "out"), 0, sums.values);
  moecheck_mark(&call, "combine");
}

}  // namespace cpu_backend
