#pragma once

// The steps of one expert's routes, in certain arithmetic.

#include "harness/verdicts/lattice/arithmetic.h"
#include "reference/layer/layer_plan.h"

namespace moecheck {

inline constexpr Tally kUnknownSum{.noise = Certain::unknown().noise};

// Where the experts of one scheme are quantized. With `open`, the profile's variants do not apply.
struct QuantizationSites {
  QuantizationSites(const Scheme& scheme, const Problem& problem, const Profile& profile, bool open);

  bool span_calls() const {
    return x.spans_calls() || gemm1.spans_calls() || act.spans_calls() || route.spans_calls();
  }
  bool hold() const { return x.holds() && gemm1.holds() && act.holds() && route.holds(); }

  QuantizationStep x;
  QuantizationStep gemm1;
  QuantizationStep act;
  QuantizationStep route;
};

// What the narrowest legal kernel holds.
struct LeastWidths {
  Accumulator any_sum;
  Accumulator matrix_unit;
};

// Rows of the layer's dtype.
std::vector<Certain> certain_rows(const Tensor& rows);
std::vector<Certain> totals(std::span<const Tally> sums, const Accumulator& accumulator);

class RouteProof {
 public:
  // With `hidden_weights`, the kernel's router weights are its own, and are not shown.
  RouteProof(const LayerSpec& spec, const ExpertRoutes& routes, LeastWidths widths, QuantizationSites& sites,
             bool hidden_weights)
      : spec_(spec),
        dtype_(*spec.scheme.dtype),
        routes_(routes),
        widths_(widths),
        sites_(sites),
        hidden_weights_(hidden_weights) {}

  // The sums of the last GEMM among the steps, with what follows it.
  std::vector<Tally> run(std::span<const RouteStep> steps, Expert expert, std::vector<Certain> inputs);

  std::vector<Tally> run_zero_experts(std::vector<Certain> inputs);

 private:
  void apply(const step::WeighInput&);
  void apply(const step::Quantize& step);
  void apply(const step::Multiply& step);
  void apply(const step::WeighGemm1&) { weigh_sums(); }
  void apply(const step::Requantize& step);
  void apply(const step::Activate& step);
  void apply(const step::WeighAct&) { weigh_rows(); }
  void apply(const step::WeighOutput&) { weigh_sums(); }
  void apply(const step::Store& step);

  int64_t width() const { return std::ssize(rows_) / routes_.size(); }
  Certain weight(int64_t route) const;
  void weigh_rows();
  void weigh_sums();
  Certain evaluate(double (*function)(const Activation&, double), const Activation& activation,
                   Certain input) const;

  const LayerSpec& spec_;
  const Format& dtype_;
  const ExpertRoutes& routes_;
  const LeastWidths widths_;
  QuantizationSites& sites_;
  const bool hidden_weights_;

  Expert expert_;
  std::vector<Certain> rows_;
  std::vector<Tally> sums_;
};

}  // namespace moecheck
