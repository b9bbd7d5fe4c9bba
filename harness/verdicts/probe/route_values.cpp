#include "harness/verdicts/probe/route_values.h"

#include <stdexcept>

#include "harness/verdicts/legal/quantizer.h"
#include "harness/verdicts/probe/activation_values.h"
#include "reference/quantize/variant.h"

namespace moecheck {
namespace {

// Every rounding to the dtype may or may not happen, whatever a profile says.
struct RouteValues {
  void operator()(const step::WeighInput& /*step*/) { weigh(); }

  void operator()(const step::Quantize& step) {
    const auto half = static_cast<size_t>(step.half);
    if (setting.rules.at(half)->empty()) return;
    quantize_values(*setting.rules.at(half), setting.tensor_amax.at(half), row);
    maybe_round();
  }

  void operator()(const step::Multiply& step) {
    row = (step.half == Half::First ? expert.first : expert.second)(row);
    finish(step.half == Half::First ? Stage::Gemm1 : Stage::Gemm2);
  }

  void operator()(const step::WeighGemm1& /*step*/) { weigh(); }
  void operator()(const step::WeighAct& /*step*/) { weigh(); }
  void operator()(const step::WeighOutput& /*step*/) { weigh(); }
  void operator()(const step::Store& /*step*/) {}
  [[noreturn]] void operator()(const step::Requantize& /*step*/) {
    throw std::logic_error("a probe cannot requantize");
  }

  void operator()(const step::Activate& /*step*/) {
    row = activation_values(setting.activation, setting.dtype, row);
    finish(Stage::Act);
  }

  void maybe_round() {
    for (LegalValues& value : row) value = value.maybe_rounded(setting.dtype);
  }

  void weigh() {
    if (router_weight.hull().low == 1 && router_weight.hull().high == 1) return;
    for (LegalValues& value : row) value = (value * router_weight).maybe_rounded(setting.dtype);
  }

  void finish(Stage stage) {
    if (setting.gain && setting.gain->stage == stage) {
      for (LegalValues& value : row)
        value = value.maybe_rounded(setting.dtype) * LegalValues(setting.gain->factor);
    }
    maybe_round();
  }

  const RouteSetting& setting;
  const SparseExpert& expert;
  const LegalValues& router_weight;
  std::vector<LegalValues> row;
};

}  // namespace

bool has_few_values(const RouteStep& step) {
  if (const auto* quantize = std::get_if<step::Quantize>(&step))
    return !quantize->quantizer.active() || (check_quantizer_text(quantize->quantizer.variant).group == 0 &&
                                             !is_own_quantizer({quantize->quantizer.quantization,
                                                                quantize->quantizer.static_scale.has_value()},
                                                               quantize->quantizer.variant));
  return !std::holds_alternative<step::Requantize>(step);
}

std::vector<LegalValues> route_values(const RouteSetting& setting, std::span<const RouteStep> steps,
                                      const SparseExpert& expert, const LegalValues& router_weight,
                                      std::span<const float> x) {
  RouteValues pass{setting, expert, router_weight, std::vector<LegalValues>(x.begin(), x.end())};
  pass.maybe_round();  // x is in the dtype already, but a unit may flush its subnormals
  for (const RouteStep& next : steps) std::visit(pass, next);
  return std::move(pass.row);
}

}  // namespace moecheck
