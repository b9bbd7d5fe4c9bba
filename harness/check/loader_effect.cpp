#include "harness/check/loader_effect.h"

#include <cmath>

#include "cases/rank_split.h"
#include "harness/judge/judge.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/layer/loader.h"

namespace moecheck {
namespace {

constexpr int64_t kTokensMeasured = 4;

double relative_error(const std::vector<float>& values, const std::vector<float>& ideal) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < ideal.size(); ++i) {
    errors += (double{values[i]} - ideal[i]) * (double{values[i]} - ideal[i]);
    squares += double{ideal[i]} * ideal[i];
  }
  return std::sqrt(errors / squares);
}

}  // namespace

std::optional<LoaderEffect> measure_loader(const Case& test, const TensorMap& outputs,
                                           const Profile& profile) {
  const Problem& problem = test.problem;
  const LayerSpec* spec = find_layer(problem);
  if (spec == nullptr || test.lattice || test.probe || rank_count(problem) > 0) return std::nullopt;
  const bool scaled = spec->scheme.activations.scaled();
  const bool skips_quantizer = scaled && (profile.x_quant == "none" || profile.act_quant == "none");
  const bool rounds_scales = (profile.gemm1.rounds_scales && profile.is_open(ProfileField::Gemm1)) ||
                             (profile.gemm2.rounds_scales && profile.is_open(ProfileField::Gemm2));
  if (!skips_quantizer && !rounds_scales && !requantizes_weights(problem, profile)) return std::nullopt;

  const LayerOptions rows{.routing = routing_behind(problem, outputs),
                          .tokens = count_up(std::min(kTokensMeasured, problem.find("x").dim(0)))};
  const auto out_by = [&](const Profile& steps) {
    return to_floats(run_layer(problem, steps, rows).at("out"));
  };
  const std::vector<float> ideal = out_by({.round = {}, .x_quant = "none", .act_quant = "none"});
  Profile loader{.x_quant = profile.x_quant, .act_quant = profile.act_quant, .w_quant = profile.w_quant};
  loader.gemm1.rounds_scales = profile.gemm1.rounds_scales;
  loader.gemm2.rounds_scales = profile.gemm2.rounds_scales;
  const LoaderEffect effect{relative_error(out_by(loader), ideal), relative_error(out_by({}), ideal)};
  return std::isfinite(effect.error + effect.error_without) ? std::optional(effect) : std::nullopt;
}

}  // namespace moecheck
