// Faults as rows of a table. Each says when it strikes, and replaces a step or two of the model kernel.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backends/faulty/call.h"
#include "reference/layer/combine.h"
#include "reference/layer/expert_pass.h"
#include "reports/culprit.h"

namespace moecheck::faulty {

// a·bᵀ + bias, for one expert's rows. The ops `gemm` and `quantize` count as Half::First.
struct Product {
  Half half;
  const Matrix& a;
  const Matrix& b;
  std::span<const float> bias;
};

// One expert's rows of x or of h, on their way into a GEMM.
struct Operand {
  Half half;
  const Tensor& values;
  const InputQuantizer& quantizer;
};

// One token's terms, the shared expert's last. A slot without a route has no values.
struct TokenSum {
  int64_t token;
  std::span<Term> slots;
  std::span<const float> router_weights;
  std::span<float> memory;  // the token's [top_k + 1, hidden] of the workspace

  std::span<Term> routed() const { return slots.first(slots.size() - 1); }
};

// What a backend must claim for a behaviour to be a fault. Without the claim, the behaviour would be legal.
enum class Claim : uint8_t { None, Deterministic, BatchInvariant, Fp32Sum, All };

// The kernel that claims to be deterministic splits GEMM2 so many ways, and declares that.
inline constexpr int64_t kAtomicSplits = 4;

struct Fault {
  std::string_view name;
  std::string_view description;
  // Whether it could touch this call, from parameters and shapes alone.
  bool (*applies)(const Call&) = nullptr;

  // Steps, in the kernel's order. Those that return something do so in place of kernel.h's plain step.
  void (*receive)(const Call& outline, TensorMap& tensors) = nullptr;  // in the kernel's form
  void (*configure)(Call&) = nullptr;
  Routing (*route)(const Call&, const Tensor& logits) = nullptr;
  void (*dispatch)(const Call&, std::span<const int64_t> tokens, std::vector<ExpertRoutes>& plan) = nullptr;
  void (*load)(const Call&, const ExpertRoutes&, Expert&) = nullptr;
  void (*read_weight)(const Call&, Half, Matrix&) = nullptr;
  Matrix (*quantize)(const Call&, const Operand&) = nullptr;
  std::vector<float> (*multiply)(const Call&, const Product&) = nullptr;
  void (*before_activation)(const Call&, std::span<float> z) = nullptr;  // one row
  void (*after_activation)(const Call&, std::span<float> h) = nullptr;   // one row, not yet rounded
  void (*sum)(const Call&, const TokenSum&) = nullptr;
  void (*finish)(const Call&, TensorMap& outputs) = nullptr;

  Claim claim = Claim::None;
  bool hangs = false;
  bool caches_workspace = false;  // on the device, in place of the caller's
  bool on_default_stream = false;
  bool remembers = false;  // earlier calls, so that it must keep its worker
  bool repeatable = true;  // its outputs follow from the problem alone, whatever memory held

  Culprit culprit = Culprit::Unknown;  // what a diagnosis should name, if probes can tell
  Mutation mutation;

  // Filled in by all_faults().
  std::string_view stage;
  bool shipped = true;          // it was reported in a public kernel
  bool in_each_scheme = false;  // it must be caught in every scheme that it applies to
};

// This stage's faults need features, and so run on no case of the other stages.
inline constexpr std::string_view kDataPathStage = "dispatch";

// The shipped ones first.
const std::vector<Fault>& all_faults();

// Each change that can be made at each step, as a fault for all schemes that have the step.
const std::vector<Fault>& mutations();
// The kernel without a fault: the one that claims nothing, and the one that makes every claim.
const std::vector<Fault>& controls();
const Fault& control_for(const Fault& fault);

}  // namespace moecheck::faulty
