#include "collective.h"

#include <algorithm>

#include "dispatch.h"
#include "layer.h"
#include "quantizer.h"
#include "token_steps.h"

namespace cpu_backend {
namespace {

std::vector<int> ranks_of_experts(const Call& call, int64_t ranks) {
  const int64_t experts = physical_experts(call);
  const bool round_robin = choice(call, "placement", {"linear", "round_robin"}) == 1;
  std::vector<int> owners(experts);
  for (int64_t id = 0; id < experts; ++id) owners[id] = static_cast<int>(id % ranks);
  // Under linear placement, each rank has as many experts as if they were dealt in turn.
  if (!round_robin) std::ranges::sort(owners);
  return owners;
}

// Returns the tokens that have a route to each rank.
std::vector<std::vector<int64_t>> tokens_for_ranks(const Call& call, const Choices& choices, int ranks) {
  const std::vector<int> owners = ranks_of_experts(call, ranks);
  std::vector<std::vector<int64_t>> tokens(ranks);
  for (int64_t position = 0; position < std::ssize(choices.ids); ++position) {
    if (choices.ids[position] < 0) continue;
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

// Sends those rows of so many values, and returns the ones that arrive.
template <typename T>
std::vector<T> send_rows(const World& world, const Traffic& traffic, const std::vector<T>& values,
                         int64_t width, const std::vector<int64_t>& rows) {
  return world.all_to_all(traffic, rows_at(values.data(), width, width, rows), width);
}

Rows send_in_16_bits(const World& world, const Traffic& traffic, const Rows& rows, Type dtype,
                     const std::vector<int64_t>& outgoing) {
  std::vector<uint16_t> own(rows.values.size());
  store(dtype, rows.values, own.data(), 0);
  const std::vector<uint16_t> codes = send_rows(world, traffic, own, rows.width, outgoing);
  Rows arrived(std::ssize(codes) / rows.width, rows.width);
  load(dtype, codes.data(), 0, arrived.values);
  return arrived;
}

Rows dispatch(const Call& call, const World& world, const Traffic& traffic, const Rows& x,
              const std::vector<int64_t>& outgoing) {
  if (!travels_in_fp8(call)) return send_in_16_bits(world, traffic, x, read_scheme(call).dtype, outgoing);
  const Fp8Rows own = send_in_fp8(x);
  return receive_fp8(call, {x.width, send_rows(world, traffic, own.codes, x.width, outgoing),
                            send_rows(world, traffic, own.scales, own.groups(), outgoing)});
}

// Without them, each rank scales the rows that it gets.
CommonScales common_scales(const Call& call, const World& world, const Rows& x) {
  if (choice(call, "rank_scales", {"own", "common"}) == 0) return {};
  const auto largest_of_all = [&world](float own) {
    const std::vector<int> one_each(world.size(), 1);
    return std::ranges::max(world.all_to_all({one_each, one_each}, std::vector(world.size(), own), 1));
  };
  const Rows received = travels_in_fp8(call) ? receive_fp8(call, send_in_fp8(x)) : x;
  return {largest_of_all(largest_magnitude(received.values)), largest_of_all};
}

}  // namespace

void run_collective_layer(const Call& call, const World& world) {
  const DLTensor& x = required_input(call, "x");
  const Choices choices = layer_choices(call);
  const Choices physical = physical_choices(call, choices);
  std::vector<int64_t> outgoing;
  std::vector<int> counts;
  for (const std::vector<int64_t>& tokens : tokens_for_ranks(call, physical, world.size())) {
    outgoing.insert(outgoing.end(), tokens.begin(), tokens.end());
    counts.push_back(static_cast<int>(tokens.size()));
  }
  // A rank past its capacity says so in place of its counts, so that none is left waiting for it.
  const bool over = is_past_capacity(call);
  const Traffic traffic = world.announce(over ? std::vector(world.size(), -1) : counts);
  if (std::ranges::count(traffic.received, -1) > 0)
    throw std::runtime_error("a rank brings more tokens than the capacity");
  const Rows inputs = routed_inputs(call);
  Rows arrived = dispatch(call, world, traffic, inputs, outgoing);
  Choices routes{physical.slots, send_rows(world, traffic, physical.ids, physical.slots, outgoing),
                 send_rows(world, traffic, physical.weights, physical.slots, outgoing)};
  moecheck_mark(&call, "dispatch");

  Rows served = layer_sums(call, std::move(arrived), std::move(routes), Serves::Routed,
                           common_scales(call, world, inputs));
  const Rows shared = layer_sums(call, load_rows(x), choices, Serves::Shared);
  const bool shared_last = adds_shared_last(call);
  Rows sums = shared_last ? Rows(shared.count, served.width) : shared;

  // As in DeepEP, each rank's sum comes back in 16 bits. They are added in order, so a rerun gives the same
  // bits.
  const int64_t width = served.width * (moecheck_int(&call, "unsummed", 0) != 0 ? choices.slots : 1);
  served.count = std::ssize(served.values) / width;
  served.width = width;
  std::vector<int64_t> every_row(served.count);
  std::iota(every_row.begin(), every_row.end(), 0);
  const std::vector<float> returned =
      send_in_16_bits(world, traffic.reversed(), served, float_type(x), every_row).values;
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
