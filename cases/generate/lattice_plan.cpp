#include "cases/generate/lattice_plan.h"

#include <algorithm>
#include <cmath>

#include "cases/generate/granule.h"
#include "cases/generate/routing_data.h"

namespace moecheck {
namespace {

constexpr float kSaturatedGate = 128;  // exp(-128) is 0 in fp32
constexpr double kMostTerms = 16;      // in an output, over all of its routes
constexpr int64_t kLeastSize = 16;

float power_below(double value) { return std::ldexp(1.0F, std::ilogb(value)); }
double significand(double value) { return std::fabs(value) / power_below(value); }

// Magnitudes that may share a scale.
struct Magnitudes {
  std::vector<double> values;
  double error = 0;  // by which the true values may fall short, relatively

  void add(double value) {
    if (value != 0) values.push_back(std::fabs(value));
  }
  void add(const Magnitudes& other) {
    values.insert(values.end(), other.values.begin(), other.values.end());
    error = std::max(error, other.error);
  }
  double top() const { return std::ranges::max(values); }
  bool within(double ratio) const {
    return std::ranges::all_of(values, [&](double value) {
      return significand(value) == significand(top()) && value * ratio >= top();
    });
  }
};

// Whether every legal quantizer keeps them.
bool survive(const Magnitudes& group, const Scheme& scheme) {
  const Quantization& quantization = scheme.activations;
  if (group.values.empty()) return true;
  if (!std::ranges::all_of(group.values,
                           [&](double value) { return round_to(*scheme.dtype, value) == value; })) {
    return false;
  }
  if (!quantization.scaled()) return true;
  const Format& element = *quantization.element;
  if (element.kind == FormatKind::Integer) return group.within(1);
  const double head = significand(group.top());
  // A scale that is a power of two leaves the significand to the code. Block FP8 has such variants too.
  const bool code_holds_head = round_to(element, head) == head && head <= significand(max_value(element));
  if (quantization.blocked() && !quantization.global_scale && !code_holds_head) return false;
  if (quantization.scale != &kE8m0) return group.within(element.packed() ? 4 : 16);
  if (head == 1 && group.error > 0) return false;  // just under a power of two, some variants clip
  return group.within(element.packed() ? (head == 1 ? 4 : 2) : 16);
}

// Tries the plans for a line, richest first.
class Planner {
 public:
  Planner(const CaseLine& line, std::vector<float> weights)
      : line_(line), activation_(line.activation), weights_(std::move(weights)), schemes_{line.scheme} {
    if (const std::optional<Scheme> shared = shared_scheme_of(line)) {
      schemes_.push_back(*shared);
      weights_.push_back(1);
    }
  }

  LatticePlan plan() const {
    LatticePlan plan = start();
    const float gate = plan.gate;
    for (const Doubling doubling : {Doubling::PerGroup, Doubling::PerToken, Doubling::Never}) {
      for (const bool all_biases : {true, false}) {
        for (const std::vector<float>& ups : up_choices(gate, doubling)) {
          plan.doubling = doubling;
          plan.ups = ups;
          if (line_.expert_bias) {
            plan.gate_biases =
                all_biases && plan.negative_gate_closes ? std::vector{0.0F, gate} : std::vector{0.0F};
            plan.up_biases = {-ups[0], ups[0]};
            if (all_biases) plan.up_biases.push_back(0);
          }
          if (complete(plan)) return plan;
        }
      }
    }
    return {.obstacle = "its activations or router weights need more bits than its formats keep"};
  }

 private:
  LatticePlan start() const {
    LatticePlan plan;
    const bool fp16 = line_.scheme.dtype == &kFp16;
    const bool polynomial = activation_.kind == ActivationKind::Relu2;
    plan.gate = polynomial ? 8 : kSaturatedGate;
    if ((line_.weight_on == WeightOn::Input || line_.weight_on == WeightOn::Gemm1) && !polynomial)
      plan.gate /= power_below(std::ranges::min(weights_));
    if (line_.data == Data::LatticeRange) {
      plan.x_unit = fp16 ? 0x1p10F : 0x1p17F;
      // Where u must stay small, g does too, since their weights may share a scale.
      const bool small_up = activation_.limit || activation_.beta != 0;
      if (!fp16 && !small_up) plan.gate *= 0x1p10F;
    }
    plan.negative_gate_closes = activation_.kind != ActivationKind::Identity;
    return plan;
  }

  std::vector<std::vector<float>> up_choices(float gate, Doubling doubling) const {
    if (!activation_.gated) return {{gate}};
    if (activation_.kind == ActivationKind::Situ) return {{32 * power_below(activation_.beta)}};
    std::vector<std::vector<float>> choices;
    if (activation_.limit) {
      // Some rows stay inside the clamp, and some go far past it.
      const float below = power_below(*activation_.limit);
      const float inside = below / (doubling == Doubling::Never ? 1 : 2);
      choices = {{inside, 4 * below}, {inside}, {inside / 2}};
    }
    if (activation_.beta != 0) choices.push_back({power_below(activation_.beta)});
    if (!activation_.limit) choices.push_back({std::max(gate / kSaturatedGate, 1.0F)});
    return choices;
  }

  // Adds the nominal h of one channel. False if the function's value is not close enough to one.
  bool add_act(double g, double u, double weight, Magnitudes& acts) const {
    const Format& dtype = *line_.scheme.dtype;
    if (round_to(dtype, g) != g || round_to(dtype, u) != u) return false;
    double product = line_.weight_on == WeightOn::Act ? weight : 1;
    for (const double factor :
         {gate_factor(activation_, g), activation_.gated ? up_factor(activation_, u) : 1}) {
      const double nominal = std::fabs(factor) < 0x1p-40 ? 0 : round_to(dtype, factor);
      if (nominal != 0) acts.error = std::max(acts.error, std::fabs(factor / nominal - 1));
      product *= nominal;
    }
    acts.add(product);
    return acts.error <= std::ldexp(1.0, -dtype.mantissa_bits - 7);
  }

  // Every h that a row can hold, given the sizes of its x and its router weight.
  std::optional<Magnitudes> acts_of_row(const LatticePlan& plan, const std::vector<float>& sizes,
                                        float weight) const {
    const double before = line_.weight_on == WeightOn::Input ? weight : 1;
    const double after = line_.weight_on == WeightOn::Gemm1 ? weight : 1;
    const auto sums = [&](const std::vector<float>& units, const std::vector<float>& biases) {
      std::vector<double> all;
      for (const float size : sizes) {
        for (const float unit : units) {
          for (const float bias : biases) {
            for (const double sign : {-1, 1}) all.push_back((sign * size * unit * before + bias) * after);
          }
        }
      }
      return all;
    };
    Magnitudes acts;
    for (const double g : sums({plan.gate}, plan.gate_biases)) {
      for (const double u : sums(plan.ups, plan.up_biases)) {
        if (!add_act(g, u, weight, acts)) return {};
      }
    }
    return acts;
  }

  // Checks that the plan's values survive, and works out what follows from them.
  bool complete(LatticePlan& plan) const {
    using Sizes = std::vector<std::vector<float>>;
    const Sizes rows = plan.doubling == Doubling::PerGroup   ? Sizes{{1, 2}}
                       : plan.doubling == Doubling::PerToken ? Sizes{{1}, {2}}
                                                             : Sizes{{1}};
    Magnitudes all_inputs;
    Magnitudes all_acts;
    Magnitudes terms;
    LatticePlan unbiased = plan;
    unbiased.gate_biases = unbiased.up_biases = {0};
    for (const float& weight : weights_) {
      const bool shared = schemes_.size() > 1 && &weight == &weights_.back();
      for (const std::vector<float>& sizes : rows) {
        Magnitudes inputs;
        for (const float size : sizes)
          inputs.add(size * plan.x_unit * (line_.weight_on == WeightOn::Input ? weight : 1));
        const std::optional<Magnitudes> acts = acts_of_row(shared ? unbiased : plan, sizes, weight);
        const auto keeps = [&](const Scheme& scheme) {
          return survive(inputs, scheme) && survive(*acts, scheme);
        };
        if (!acts || acts->values.empty() || !std::ranges::all_of(schemes_, keeps)) return false;
        all_inputs.add(inputs);
        all_acts.add(*acts);
        const double after =
            (line_.weight_on == WeightOn::Output ? weight : 1) * (shared ? 1 : line_.routed_scale);
        for (const double h : acts->values) terms.add(h * after);
      }
    }
    const auto shares_scale = [](const Scheme& scheme) {
      return scheme.activations.per_tensor() || scheme.activations.global_scale;
    };
    if (std::ranges::any_of(schemes_, shares_scale) && !(all_inputs.within(64) && all_acts.within(64)))
      return false;
    // The largest value gets the code 128, or under a global scale the code 6 and the block scale 64.
    const double top_code = line_.scheme.activations.global_scale ? 6 * 64 : 128;
    plan.x_scale = static_cast<float>(all_inputs.top() / top_code);
    plan.act_scale = static_cast<float>(all_acts.top() / top_code);
    return thin_out(plan, terms);
  }

  // Takes as many terms as leave the positive ones, and the negative ones, well inside 8 bits.
  bool thin_out(LatticePlan& plan, const Magnitudes& terms) const {
    double finest = terms.top();
    double mean = 0;
    for (const double term : terms.values) {
      finest = std::min(finest, granule(term));
      mean += term / static_cast<double>(terms.values.size());
    }
    const auto routes = static_cast<double>(line_.unsummed ? 1 : line_.top_k() + std::ssize(schemes_) - 1);
    double total = std::min(kMostTerms, 192 * finest / mean);
    if (line_.data == Data::LatticeCodes) {
      // A full-width code leaves room for nothing else.
      if (significand(terms.top()) != 1 || !terms.within(0x1p20)) return false;
      total = 1;
    }
    const int64_t ranks = line_.tp.size * (line_.unsummed ? 1 : line_.ep.size);
    if (total < 1 || total * 4 < static_cast<double>(ranks)) return false;
    plan.terms = total / routes;
    float unit = 0.5F;  // of the output
    if (line_.data == Data::LatticeRange) unit = line_.scheme.dtype == &kFp16 ? 0x1p7F : 0x1p20F;
    if (line_.data == Data::LatticeCodes) unit = 8;  // so that fp16 holds the smallest codes too
    plan.down = static_cast<float>(unit / finest);
    if (line_.data == Data::LatticeCodes) return true;  // b2 would leave them no room
    const float least_weight = line_.weight_on == WeightOn::Output ? std::ranges::min(weights_) : 1;
    plan.down_bias = unit / static_cast<float>(granule(least_weight * line_.routed_scale));
    return true;
  }

  const CaseLine& line_;
  const Activation& activation_;
  std::vector<float> weights_;  // the router's, then 1 for a shared expert
  std::vector<Scheme> schemes_;
};

}  // namespace

LatticePlan plan_lattice(const CaseLine& line) {
  const auto none = [](std::string why) { return LatticePlan{.obstacle = std::move(why)}; };
  if (std::min(line.latent > 0 ? line.latent : line.hidden, line.intermediate / line.tp.size) < kLeastSize) {
    return none("with a hidden or intermediate size under 16, its output would be mostly zero");
  }
  if (line.data == Data::LatticeRounding &&
      (line.route != RouteFrom::Given || line.weight_on != WeightOn::Output)) {
    return none("it brings its own router weights, and needs them on the output");
  }
  if (line.routed_scale != 1 && (round_to(kBf16, line.routed_scale) != line.routed_scale ||
                                 line.shared == SharedExpert::Fused || line.data == Data::LatticeRounding)) {
    return none("a legal kernel may round at its routed_scale");
  }
  if (line.latent > 0 && (line.latent_norm || line.latent_bias || line.data == Data::LatticeMirror ||
                          line.data == Data::LatticeRounding)) {
    return none("it does not stay exact through these latent projections");
  }
  if (line.shared_limit) return none("it is planned for one limit");
  if (line.route == RouteFrom::Given) return Planner(line, {1, 0.5F}).plan();
  if (line.route == RouteFrom::Router) return none("a router GEMM gives inexact weights");
  if (line.expert_scale) return none("a scale for each expert gives inexact weights");
  if (line.logits != LogitData::Separated || line.bias > BiasData::Small) {
    return none("a lattice brings its own logits, and takes bias=none or bias=small");
  }
  const std::optional<ExactLogits> logits = exact_logits(line.router);
  const auto exact = [](float weight) {
    return weight >= 0x1p-10F && weight <= 64 && round_to(kBf16, weight) == weight;
  };
  if (!logits || !std::ranges::all_of(logits->weights, exact))
    return none("this router's weights are never exact");
  return Planner(line, logits->weights).plan();
}

std::optional<std::string> lattice_obstacle(const CaseLine& line) {
  if ((line.op == Op::Gemm || line.op == Op::Combine) && line.data == Data::Lattice) return {};
  if (line.op != Op::MoeLayer) return "only moe_layer, gemm and combine have lattices";
  std::string obstacle = plan_lattice(line).obstacle;
  return obstacle.empty() ? std::nullopt : std::optional(std::move(obstacle));
}

}  // namespace moecheck
