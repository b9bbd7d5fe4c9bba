#include "layer.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "activation.h"
#include "dispatch.h"
#include "host.h"
#include "parts.h"
#include "quantizer.h"
#include "router.h"
#include "token_steps.h"

namespace cpu_backend {
namespace {

// An expert with more routes than this is taken in several batches.
constexpr int64_t kBatchRoutes = 256;

enum class WeightOn : uint8_t { Output, Gemm1, Input, Act };

WeightOn read_weight_on(const Call& call) {
  return static_cast<WeightOn>(choice(call, "weight_on", {"output", "gemm1", "input", "act"}));
}

bool routes_itself(const Call& call) { return moecheck_input(&call, "topk_ids") == nullptr; }

// The routed experts' matrices, or the shared expert's.
struct Experts {
  Experts(const Call& call, const std::string& prefix, const Storage& storage, int64_t hidden, bool gated)
      : w13(call, prefix + "w13", storage, hidden),
        width(w13.rows() / (gated ? 2 : 1)),
        w2(call, prefix + "w2", storage, width),
        b13(moecheck_input(&call, (prefix + "b13").c_str())),
        b2(moecheck_input(&call, (prefix + "b2").c_str())) {}

  Operand w13;
  int64_t width;
  Operand w2;
  const DLTensor* b13;
  const DLTensor* b2;
};

// Without a bias it adds 0, which turns -0 into 0.
void add_bias(std::span<float> row, const DLTensor* bias, int64_t expert, int64_t first_column) {
  if (bias == nullptr) {
    for (float& value : row) value += 0;
    return;
  }
  const float* values = static_cast<const float*>(bias->data) + expert * bias->strides[0] + first_column;
  for (size_t c = 0; c < row.size(); ++c) row[c] += values[c];
}

void multiply_each(std::span<float> row, float factor) {
  if (factor == 1) return;
  for (float& value : row) value *= factor;
}

struct Route {
  int64_t token;
  int64_t position;  // token * top_k + slot; -1 for the shared expert
  float weight;
  WeightOn weight_on;

  float weight_at(WeightOn step) const { return step == weight_on ? weight : 1; }
};

// Consecutive routes to one expert.
struct Batch {
  const Experts* experts;
  int64_t expert;
  int64_t first;
  int64_t count;
};

// Routes that share a scheme, and any per-tensor scale of their activations.
struct Plan {
  void add(const Experts& experts, int64_t expert, const std::vector<Route>& added) {
    for (int64_t done = 0; done < std::ssize(added); done += kBatchRoutes) {
      batches.push_back(
          {&experts, expert, std::ssize(routes) + done, std::min(kBatchRoutes, std::ssize(added) - done)});
    }
    routes.insert(routes.end(), added.begin(), added.end());
  }

  Storage activations;
  Activation activation;
  int64_t width;
  bool routed;  // only these routes show in the stages, or weigh their input
  std::vector<Route> routes;
  std::vector<Batch> batches;
};

Choices given_choices(const Call& call, int64_t experts) {
  const DLTensor& ids = required_input(call, "topk_ids");
  Choices choices{ids.shape[1], {}, load_all(&required_input(call, "topk_weights"))};
  for (int64_t i = 0; i < element_count(ids); ++i) {
    const int64_t id = load_integer(ids, i / choices.slots, i % choices.slots);
    choices.ids.push_back(id >= 0 && id < experts ? static_cast<int32_t>(id) : -1);
  }
  return choices;
}

class Layer {
 public:
  Layer(const Call& call, Rows x, Choices choices, Serves serves, CommonScales common)
      : call_(call),
        serves_(serves),
        common_(std::move(common)),
        scheme_(read_scheme(call)),
        activation_(call),
        weight_on_(read_weight_on(call)),
        unsummed_(moecheck_int(&call, "unsummed", 0) != 0),
        x_(std::move(x)),
        choices_(std::move(choices)),
        sums_(unsummed_ ? x_.count * choices_.slots : x_.count, x_.width) {}

  Rows run() && {
    const Experts routed(call_, "", scheme_.weights, moecheck_int(&call_, "latent", x_.width),
                         activation_.gated());
    Plan plan{scheme_.activations, activation_, routed.width, true};
    if (serves_ != Serves::Shared) {
      for (const auto& [expert, routes] : routes_by_expert()) plan.add(routed, expert, routes);
    }
    if (serves_ != Serves::Routed && moecheck_input(&call_, "shared_w13") != nullptr) {
      execute_with_shared_expert(plan);
    } else if (serves_ != Serves::Shared) {
      execute(plan);
    }
    return std::move(sums_);
  }

 private:
  const DLTensor* stage(const Plan& plan, const char* name) const {
    return plan.routed ? moecheck_output(&call_, name) : nullptr;
  }

  std::map<int64_t, std::vector<Route>> routes_by_expert() const {
    const DLTensor* expert_map = moecheck_input(&call_, "expert_map");
    std::map<int64_t, std::vector<Route>> routes;
    for (int64_t position = 0; position < std::ssize(choices_.ids); ++position) {
      const int64_t id = choices_.ids[position];
      if (id < 0) continue;
      const int64_t local = expert_map != nullptr ? load_integer(*expert_map, id) : id;
      if (local < 0) continue;
      routes[local].push_back({position / choices_.slots, position, choices_.weights[position], weight_on_});
    }
    return routes;
  }

  std::vector<Route> shared_routes(bool fused) const {
    const bool has_gate = moecheck_input(&call_, "shared_gate") != nullptr;
    const Rows gates = has_gate ? project(x_, Operand(call_, "shared_gate", {}, x_.width)) : Rows(0, 0);
    const bool in_turn = fused && serves_ == Serves::Both;
    const int64_t first = in_turn ? moecheck_int(&call_, "ep_rank", 0) : 0;
    const int64_t step = in_turn ? moecheck_int(&call_, "ep_size", 1) : 1;
    const float share = fused ? 1 / routed_scale(call_) : 1;
    const WeightOn weight_on = fused && weight_on_ == WeightOn::Act ? weight_on_ : WeightOn::Output;
    std::vector<Route> routes;
    for (int64_t token = first; token < x_.count; token += step) {
      routes.push_back({token, -1, share * (has_gate ? sigmoid(gates[token][0]) : 1), weight_on});
    }
    return routes;
  }

  void execute_with_shared_expert(Plan& plan) {
    const Scheme scheme = read_shared_scheme(call_);
    const Experts shared(call_, "shared_", scheme.weights, x_.width, activation_.gated());
    Plan separate{scheme.activations, activation_.for_shared_expert(call_), shared.width, false};
    const bool fused = moecheck_int(&call_, "shared_fused", 0) != 0;
    (fused ? plan : separate).add(shared, 0, shared_routes(fused));
    if (fused || serves_ == Serves::Both) execute(plan);
    if (!fused) execute(separate);
  }

  void execute(const Plan& plan) {
    const bool row_per_route = plan.routed && weight_on_ == WeightOn::Input;
    const Rows x = row_per_route ? weighted_inputs(plan) : plain_inputs(plan);
    Rows h(std::ssize(plan.routes), plan.width);
    const int64_t panels = blocks_in(plan.width, kPanelRows);
    on_all_threads(std::ssize(plan.batches) * panels, [&](int64_t task) {
      first_gemm(plan, plan.batches[task / panels], task % panels * kPanelRows, x, row_per_route, h);
    });
    moecheck_mark(&call_, "gemm1");

    std::vector<int64_t> positions;
    positions.reserve(plan.routes.size());
    for (const Route& route : plan.routes) positions.push_back(route.position);
    Quantizer(call_, plan.activations, "act_scale")
        .apply(h, {stage(plan, "act_q"), stage(plan, "act_q_scale"), positions},
               common_.act_amax ? common_.act_amax(largest_magnitude(h.values)) : 0);

    // One thread adds all the experts to its columns, in order, so the sums do not depend on scheduling.
    on_all_threads(blocks_in(x_.width, kPanelRows), [&](int64_t panel) {
      for (const Batch& batch : plan.batches) second_gemm(plan, batch, panel * kPanelRows, h);
    });
    moecheck_mark(&call_, "gemm2");
  }

  Rows plain_inputs(const Plan& plan) const {
    Rows x = x_;
    if (plan.routed && takes_sent_codes(call_)) return x;
    Quantizer(call_, plan.activations, "x_scale")
        .apply(x, {stage(plan, "x_q"), stage(plan, "x_q_scale")}, common_.x_amax);
    return x;
  }

  Rows weighted_inputs(const Plan& plan) const {
    Rows x(std::ssize(plan.routes), x_.width);
    for_each_row(x.count, x.width, [&](int64_t row) {
      const Route& route = plan.routes[row];
      std::ranges::transform(x_[route.token], x[row].begin(), [&](float value) {
        return nearest(scheme_.dtype, value * route.weight_at(WeightOn::Input));
      });
    });
    // A per-tensor scale is taken before the routes leave for their ranks.
    const bool fused = moecheck_int(&call_, "shared_fused", 0) != 0;
    float amax = 0;
    for (int64_t token = 0; token < x_.count; ++token) {
      const float token_amax = largest_magnitude(x_[token]);
      if (fused) amax = std::max(amax, token_amax);
      for (int64_t i = token * choices_.slots; i < (token + 1) * choices_.slots; ++i) {
        if (choices_.ids[i] < 0) continue;
        amax = std::max(amax, nearest(scheme_.dtype, token_amax * std::abs(choices_.weights[i])));
      }
    }
    Quantizer(call_, plan.activations, "x_scale").apply(x, {}, amax);
    return x;
  }

  static void show(const DLTensor* stage, const Route& route, int64_t column, std::span<const float> values) {
    if (stage != nullptr && route.position >= 0) {
      store_values(stage, route.position * stage->shape[2] + column, values);
    }
  }

  // One panel of channels, from x to h.
  void first_gemm(const Plan& plan, const Batch& batch, int64_t first_channel, const Rows& x,
                  bool row_per_route, Rows& h) const {
    const auto routes = std::span(plan.routes).subspan(batch.first, batch.count);
    Rows inputs(batch.count, x.width);
    for (int64_t i = 0; i < batch.count; ++i) {
      std::ranges::copy(x[row_per_route ? batch.first + i : routes[i].token], inputs[i].begin());
    }
    const int64_t channels = std::min(kPanelRows, plan.width - first_channel);
    const DLTensor* gemm1 = stage(plan, "gemm1");
    const auto half = [&](int64_t first_row) {
      Rows z = batch.experts->w13.product(batch.expert, first_row, channels, inputs.values);
      for (int64_t i = 0; i < batch.count; ++i) {
        const std::span<float> row = z[i];
        add_bias(row, batch.experts->b13, batch.expert, first_row);
        multiply_each(row, routes[i].weight_at(WeightOn::Gemm1));
        round_each(scheme_.dtype, row);
        show(gemm1, routes[i], first_row, z[i]);
      }
      return z;
    };
    const Rows gate = half(first_channel);
    const Rows up = activation_.gated() ? half(plan.width + first_channel) : gate;

    const DLTensor* act = stage(plan, "act");
    for (int64_t i = 0; i < batch.count; ++i) {
      const std::span<float> row = h[batch.first + i].subspan(first_channel, channels);
      plan.activation.apply(gate[i], up[i], row);
      multiply_each(row, routes[i].weight_at(WeightOn::Act));
      round_each(scheme_.dtype, row);
      show(act, routes[i], first_channel, row);
    }
  }

  // One panel of columns, from h into the sums.
  void second_gemm(const Plan& plan, const Batch& batch, int64_t first_column, const Rows& h) {
    const int64_t columns = std::min(kPanelRows, x_.width - first_column);
    Rows y =
        batch.experts->w2.product(batch.expert, first_column, columns,
                                  std::span(h.values).subspan(batch.first * h.width, batch.count * h.width));
    const DLTensor* gemm2 = stage(plan, "gemm2");
    const DLTensor* weighted = stage(plan, "weighted");
    for (int64_t i = 0; i < batch.count; ++i) {
      const Route& route = plan.routes[batch.first + i];
      const std::span<float> row = y[i];
      add_bias(row, batch.experts->b2, batch.expert, first_column);
      show(gemm2, route, first_column, row);
      multiply_each(row, route.weight_at(WeightOn::Output));
      show(weighted, route, first_column, row);
      const std::span<float> sum = sums_[unsummed_ ? route.position : route.token].subspan(first_column);
      for (int64_t c = 0; c < columns; ++c) sum[c] += row[c];
    }
  }

  const Call& call_;
  Serves serves_;
  CommonScales common_;
  Scheme scheme_;
  Activation activation_;
  WeightOn weight_on_;
  bool unsummed_;
  Rows x_;
  Choices choices_;
  Rows sums_;
};

}  // namespace

Choices layer_choices(const Call& call) {
  return routes_itself(call) ? Router(call).run()
                             : given_choices(call, moecheck_int(&call, "experts", 0) +
                                                       moecheck_int(&call, "zero_experts", 0));
}

bool is_past_capacity(const Call& call) {
  const int64_t tokens = required_output(call, "out").shape[0];
  return tokens > moecheck_int(&call, "capacity", tokens);
}

Rows layer_sums(const Call& call, Rows x, Choices choices, Serves serves, CommonScales common) {
  return Layer(call, std::move(x), std::move(choices), serves, std::move(common)).run();
}

void run_layer(const Call& call) {
  const DLTensor& out = required_output(call, "out");
  if (is_past_capacity(call)) {
    throw std::runtime_error("the call brings " + std::to_string(out.shape[0]) +
                             " tokens, more than the capacity of " +
                             std::to_string(moecheck_int(&call, "capacity", 0)));
  }
  // Stages have rows for routes that this rank does not serve.
  for (const moecheck_tensor& output : std::span(call.outputs, call.output_count)) {
    const int64_t bytes = element_count(output.tensor) * output.tensor.dtype.bits / 8;
    std::fill_n(static_cast<uint8_t*>(output.tensor.data), bytes, 0);
  }
  const Choices choices = layer_choices(call);
  moecheck_mark(&call, "route");
  const bool shared_last = adds_shared_last(call);
  Rows x = routed_inputs(call);
  if (travels_in_fp8(call)) x = receive_fp8(call, send_in_fp8(x));
  Rows sums = finish_routed(call, layer_sums(call, std::move(x), physical_choices(call, choices),
                                             shared_last ? Serves::Routed : Serves::Both));
  if (shared_last)
    add_rows(layer_sums(call, load_rows(required_input(call, "x")), choices, Serves::Shared), sums);
  if (moecheck_int(&call, "ep_rank", 0) == 0) add_zero_experts(call, choices, sums);
  for_each_row(sums.count, sums.width, [&](int64_t row) { store_values(&out, row * sums.width, sums[row]); });
  moecheck_mark(&call, "combine");
}

std::string layer_stages(const Call& call) {
  std::string stages = routes_itself(call) ? "topk_ids,topk_weights," : "";
  if (moecheck_input(&call, "router_weight") != nullptr) stages += "logits,";
  // The others arise on the experts' ranks.
  if (moecheck_find_param(&call, "ranks") != nullptr) return stages;
  stages += "gemm1,act,gemm2,weighted";
  const bool hides_x = read_weight_on(call) == WeightOn::Input || takes_sent_codes(call);
  if (read_scheme(call).activations.coverage == Coverage::Unscaled) return stages;
  return stages + (hides_x ? ",act_q,act_q_scale" : ",act_q,act_q_scale,x_q,x_q_scale");
}

}  // namespace cpu_backend
