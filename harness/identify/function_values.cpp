#include "harness/identify/function_values.h"

#include <fmt/core.h>

#include <algorithm>

#include "reference/quantize/quantizer.h"
#include "reference/quantize/variant.h"

namespace moecheck {
namespace {

std::vector<std::string> silu_formulas(const Activation& activation) {
  std::vector<std::string> formulas{
      "divide", "sigmoid", "tanh",
      // CUDA and torch
      "g/(1+expf(-a))", "g*(1/(1+expf(-a)))", "g/(1+fast_expf(-a))", "g*(1/(1+fast_expf(-a)))",
      // Triton, and CUDA with intrinsics or fast math
      "g*rcp(1+fast_expf(-a))", "divide_full(g,1+fast_expf(-a))", "g*divide_full(1,1+fast_expf(-a))",
      "g*rcp(1+expf(-a))",
      // CUTLASS and its DSL
      "g*(0.5*tanh_approx(0.5*a)+0.5)", "fma(0.5*g,tanh_approx(0.5*a),0.5*g)", "g*(0.5*tanhf(0.5*a)+0.5)"};
  if (activation.alpha != 1) formulas.emplace_back("g*rcp(1+ex2(-alpha*log2e*g))");
  if (!activation.gated) return formulas;
  for (const std::string sigmoid : {"(1/(1+expf(-a)))", "rcp(1+fast_expf(-a))"})
    formulas.insert(formulas.end(), {"g*u*" + sigmoid, "g*(u*" + sigmoid + ")"});
  if (activation.beta == 0) return formulas;
  for (const std::string f :
       {"divide_full(g,1+fast_expf(-a))", "g*rcp(1+ex2(-alpha*log2e*g))", "g/(1+expf(-a))"})
    formulas.push_back(fmt::format("fma({0},up,{0}*beta)", f));
  return formulas;
}

std::vector<std::string> formulas_for(const Activation& activation) {
  std::vector<std::string> formulas;
  if (activation.kind == ActivationKind::Silu || activation.kind == ActivationKind::SiluStep)
    return silu_formulas(activation);
  if (activation.kind == ActivationKind::Gelu)
    return {"0.5*g*(1+erff(g*0.70710678))", "0.5*g*(1+erff(g/1.41421356))"};
  if (activation.kind != ActivationKind::GeluTanh) return formulas;
  for (const char* tanh : {"tanhf", "tanh_approx", "tanh"}) {
    for (const char* argument : {"0.79788456*fma(0.044715,g*g*g,g)", "0.79788456*(g+0.044715*(g*g*g))",
                                 "0.79788456*fma(0.044715*g*g,g,g)", "0.79788456*g*fma(0.044715*g,g,1)"})
      formulas.push_back(fmt::format("0.5*g*(1+{}({}))", tanh, argument));
  }
  return formulas;
}

// Each is added to a variant's name. The first changes nothing.
std::vector<std::string> division_changes(const Quantization& target) {
  std::vector<std::string> changes{""};
  if (target.scale == &kE8m0) return changes;
  if (target.global_scale) return {"", "/scale=G*(a*rcp(M))/multiplier=rcp(s*rcp(G))"};
  for (const std::string scale : {"", "/scale=multiply", "/scale=divide"}) {
    for (const char* apply : {"", "/apply=reciprocal", "/multiplier=rcp(s)", "/multiplier=M*rcp(a)",
                              "/apply=divide", "/apply=ratio"})
      changes.push_back(scale + apply);
  }
  return changes;
}

void drop_equal_variants(const Quantization& target, std::vector<std::string>& names) {
  std::vector<QuantizerFields> seen;
  std::erase_if(names, [&](const std::string& name) {
    seen.push_back(parse_quantizer(name, target));
    return std::ranges::count(seen, seen.back()) > 1;
  });
}

}  // namespace

std::vector<ActivationMath> math_values(const Activation& activation, const ActivationMath& math) {
  std::vector<ActivationMath> values{math.with(activation.kind, "correct")};
  for (const std::string& formula : formulas_for(activation))
    values.push_back(math.with(activation.kind, formula));
  return values;
}

std::vector<std::string> shipped_quantizer_values(const Quantization& target, bool static_scale,
                                                  const std::string& current, bool all) {
  const std::vector<std::string> shipped = legal_quantizers(target, static_scale);
  const std::vector<std::string> changes = division_changes(target);
  const size_t slash = std::min(current.find('/'), current.size());
  const std::string base = current.substr(0, slash);
  const bool divides_only = std::ranges::count(changes, current.substr(slash)) > 0;
  std::vector<std::string> names = shipped;
  const auto add = [&](const std::string& name, const std::string& change) {
    const QuantizerFields fields = parse_quantizer(name, target);
    // A floor under the scale is lost on a multiplier that is made from the largest value.
    const bool floored = fields.scale_floor != 0 || fields.scale_floor_divisor != 0;
    const bool from_largest = change.ends_with("(a)") || change.ends_with("ratio");
    const bool given = fields.formula == ScaleFormula::Given;
    if (fields.pow2 != PowerOfTwo::None || (from_largest && (floored || given)) ||
        (given && change.starts_with("/scale")))
      return;
    names.push_back(name + change);
  };
  for (const std::string& name : shipped) {
    if (divides_only) add(name, current.substr(slash));
  }
  for (const std::string& change : changes)
    add(std::ranges::count(shipped, base) > 0 ? base : shipped.front(), change);
  for (const std::string& change : all ? changes : std::vector<std::string>()) {
    for (const std::string& name : shipped) add(name, change);
  }
  drop_equal_variants(target, names);
  return names;
}

std::vector<std::string> odd_quantizer_values(const Quantization& target, bool static_scale) {
  const std::vector<std::string> legal = legal_quantizers(target, static_scale);
  std::vector<std::string> names = legal;
  for (const QuantizerVariant& variant : quantizer_variants()) {
    if (variant.family == quantizer_family(target, static_scale)) names.emplace_back(variant.name);
  }
  for (const char* change : {"/round=away", "/round=even", "/apply=divide", "/apply=reciprocal",
                             "/amax_floor=1e-6", "/amax_floor=1e-4", "/round=truncate"}) {
    for (const std::string& name : legal) names.push_back(name + change);
  }
  drop_equal_variants(target, names);
  return {names.begin() + std::ssize(legal), names.end()};
}

}  // namespace moecheck
