#pragma once

// The layer as a list of steps. The executor and each verdict visit them with one handler for each kind, and
// none for "any other", so a new step does not compile until all of them handle it.

#include <span>
#include <variant>

#include "reference/layer/projection.h"
#include "reference/layer/routes.h"
#include "reference/quantize/input_quantizer.h"

namespace moecheck {

// GEMM1 with its input, or GEMM2 with its.
enum class Half : uint8_t { First, Second };

enum class Stage : uint8_t { Gemm1, Act, Gemm2, Weighted };
inline constexpr EnumNames<Stage, 4> kStageNames{"stage", {"gemm1", "act", "gemm2", "weighted"}};

// What happens to the row of one route.
namespace step {

// x times the router weight, rounded to the dtype.
struct WeighInput {};

struct Quantize {
  Half half;
  InputQuantizer quantizer;
  const Format* from;      // that holds the rows
  bool by_sender = false;  // so that the kernel has no choice of quantizer
};

// The GEMM with its bias.
struct Multiply {
  Half half;
  Projection projection;
  bool takes_weight;  // its epilogue does the work of the next step, which weighs
};

struct WeighGemm1 {};

// An extra quantization of a GEMM's result, and back.
struct Requantize {
  Half half;
  ExtraQuantization extra;
};

struct Activate {
  Activation activation;
  ActivationArithmetic arithmetic;
};

struct WeighAct {
  bool rounds_first;  // h, to the dtype
};
struct WeighOutput {
  bool by_sum;  // the sum over routes forms the product, without rounding it
};

// A stage is complete.
struct Store {
  Stage stage;
  bool rounds;  // to the dtype
};

}  // namespace step

using RouteStep =
    std::variant<step::WeighInput, step::Quantize, step::Multiply, step::WeighGemm1, step::Requantize,
                 step::Activate, step::WeighAct, step::WeighOutput, step::Store>;

// What happens to the row of one token, apart from the experts.
namespace step {
// Rounds to the layer's dtype.
struct Round {
  bool rounds;
  bool may_differ;  // the profile does not say, so a kernel may do either
};
struct Scale {
  float factor;
  bool may_be_in_weights;  // a kernel may have multiplied the router weights instead
};
// Times the transpose of a 16-bit matrix, in fp32.
struct Project {
  Matrix matrix;
  std::vector<float> bias;  // may be empty
  GemmArithmetic gemm;
};
// Divides by sqrt(mean of squares + eps).
struct Normalize {
  float eps;
  bool rounds_root = false;  // to fp32
};
struct ScaleColumns {
  std::vector<float> factors;
};
// The row is quantized for its way to the experts, and dequantized to the dtype there.
struct Transmit {
  InputQuantizer quantizer;
};
}  // namespace step

using TokenStep = std::variant<step::Round, step::Scale, step::Project, step::Normalize, step::ScaleColumns,
                               step::Transmit>;

struct ExpertPlan {
  std::vector<RouteStep> steps;

  const InputQuantizer& quantizer(Half half) const;
  // The steps that lead up to that quantizer.
  std::span<const RouteStep> before(Half half) const;
  bool takes_senders_codes() const {
    return std::get<step::Quantize>(steps.at(before(Half::First).size())).by_sender;
  }
  bool weighs_input() const { return std::holds_alternative<step::WeighInput>(steps.front()); }
};

struct LayerPlan {
  std::vector<TokenStep> before_routes;  // from x to the routed experts' input, which is held in the dtype
  ExpertPlan routed;
  ExpertPlan shared;
  // The steps on the sum over routes, before a separate shared expert is added. If there are none, that
  // expert is one more term of the sum.
  std::vector<TokenStep> after_sum;
  // What multiplies the router's weights, and the shared expert's.
  float routed_factor = 1;
  float shared_factor = 1;

  // The routes of plan_routes(), with those factors.
  std::vector<ExpertRoutes> with_factors(std::vector<ExpertRoutes> experts) const;

  const ExpertPlan& of(const ExpertRoutes& routes) const { return routes.shared() ? shared : routed; }
  // Whether that input has a dynamic per-tensor scale, which every token of the call takes part in.
  bool needs_tensor_amax(Half half) const {
    return routed.quantizer(half).needs_tensor_amax() || shared.quantizer(half).needs_tensor_amax();
  }
};

// Lists the layer's steps. This reads none of the problem's inputs or experts.
LayerPlan plan_layer(const Problem& problem, const Profile& profile);

}  // namespace moecheck
