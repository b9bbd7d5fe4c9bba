#pragma once

// One call of one op, typed. Flat parameters exist only in files and at the ABI; ops.h converts.

#include <variant>

#include "reference/core/expert_store.h"
#include "reference/layer/layer_spec.h"

namespace moecheck {

struct RouteSpec {
  Router router;
  int64_t experts = 0;
  bool int64_ids = false;  // of its result
  bool operator==(const RouteSpec&) const = default;
};

struct QuantizeSpec {
  Scheme scheme;
  bool operator==(const QuantizeSpec&) const = default;
};

struct GemmSpec {
  Scheme scheme;
  bool operator==(const GemmSpec&) const = default;
};

struct ActivationSpec {
  Activation activation;
  const Format* dtype = &kBf16;
  bool operator==(const ActivationSpec&) const = default;
};

struct LayoutSpec {
  LayerSpec layer;  // whose weights are arranged
  std::string layout;
  bool operator==(const LayoutSpec&) const = default;
};

struct AlignSpec {
  int64_t experts = 0;
  int64_t alignment = kUsualAlignment;
  bool operator==(const AlignSpec&) const = default;
};

// With grouped rows, the input topk_ids [T,1] gives each row's expert.
struct ActivationQuantizeSpec {
  Activation activation;
  Scheme scheme;
  Packing packing;
  int64_t experts = 0;
  bool operator==(const ActivationQuantizeSpec&) const = default;
};

// The op's input y is [T,K,H], whatever the packing.
struct CombineSpec {
  const Format* dtype = &kBf16;
  Packing packing;
  int64_t experts = 0;
  bool operator==(const CombineSpec&) const = default;
};

// Both are in the same order.
using OpSpec = std::variant<LayerSpec, RouteSpec, QuantizeSpec, GemmSpec, ActivationSpec, LayoutSpec,
                            AlignSpec, ActivationQuantizeSpec, CombineSpec>;
enum class Op : uint8_t {
  MoeLayer,
  Route,
  Quantize,
  Gemm,
  Activation,
  Layout,
  Align,
  ActivationQuantize,
  Combine
};
inline constexpr EnumNames<Op, std::variant_size_v<OpSpec>> kOpNames{
    "op",
    {"moe_layer", "route", "quantize", "gemm", "activation", "layout", "align", "activation_quantize",
     "combine"}};

// The others serve every scheme.
constexpr bool has_scheme(Op op) {
  return op != Op::Route && op != Op::Activation && op != Op::Align && op != Op::Combine;
}

// Its tensors are named as in docs/ops.md.
struct Problem {
  OpSpec op;
  TensorMap inputs;   // change from call to call: x, logits, topk_ids, ...
  TensorMap weights;  // stay, and have no expert axis: router_weight, shared_w13, ...
  std::shared_ptr<const ExpertStore> experts;  // null for ops without experts

  // An input or a weight; absent if there is none.
  Tensor find(std::string_view name) const;
};

inline Op op_of(const Problem& problem) { return static_cast<Op>(problem.op.index()); }

// The op must be `moe_layer` or `layout`.
const LayerSpec& layer_spec(const Problem& problem);
LayerSpec& layer_spec(Problem& problem);
// Returns null unless the op is `moe_layer`.
inline const LayerSpec* find_layer(const Problem& problem) { return std::get_if<LayerSpec>(&problem.op); }

// Returns the op's scheme, if it has one.
std::optional<Scheme> scheme_of(const Problem& problem);
std::optional<Router> router_of(const Problem& problem);
// These two give the default for an op that has none.
Activation activation_of(const Problem& problem);
Packing packing_of(const Problem& problem);

// The options that a backend is sent only if it declares them, since older ones would ignore them.
std::vector<std::string> features_of(const Problem& problem);
std::vector<std::string> all_features();
// It stands for the feature of every scheme.
inline constexpr const char* kAnySchemeFeature = "any_scheme";
// A backend that declares it runs a whole collective layer in one call, as the self-test's model kernel does.
inline constexpr const char* kSimulatedRanksFeature = "simulated_ranks";
// The outputs of the op `route`.
TensorMap route_results(const RouteSpec& spec, const Routing& routing);
// The size of all its experts.
double expert_bytes(const Problem& problem);

// Sorts tensors into inputs, weights and experts by their names.
Problem make_problem(OpSpec op, const TensorMap& tensors);
// The reverse. It reads every expert.
TensorMap all_tensors(const Problem& problem);

}  // namespace moecheck
