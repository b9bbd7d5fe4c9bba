#include "cases/generate/probes.h"

#include <cmath>

#include "cases/generate/probe_design.h"

namespace moecheck {
namespace {

class ProbeLayer final : public LayerRecipe {
 public:
  explicit ProbeLayer(CaseLine line) : line_(std::move(line)) {}

  std::unique_ptr<MatrixRecipe> matrix(int64_t expert, Part part) const override {
    return probe_matrix(line_, expert, part);
  }
  Tensor x() const override { return probe_tokens(line_); }
  std::vector<float> shared_gate() const override { return {}; }

  // A static scale is 1 wherever it is not under test, so that a kernel which drops it fails one probe alone.
  float x_scale() const override {
    if (line_.data != Data::ProbeX) return 1;
    return has_global_scale() ? 0.0246F : 0.0582F;
  }

  float act_scale() const override {
    switch (line_.data) {
      case Data::ProbeH:
        return has_global_scale() ? 0.57F : 2.3F;
      case Data::ProbeX:
        return has_global_scale() ? 4 : 32;
      case Data::ProbeW13Scales:
      case Data::ProbeGemm1:
        return has_global_scale() ? 2 : 8;
      default:
        return 1;
    }
  }

 private:
  bool has_global_scale() const { return line_.scheme.activations.global_scale; }

  CaseLine line_;
};

}  // namespace

float probe_anchor(const Scheme& scheme) {
  const Quantization& activations = scheme.activations;
  // The rules for power-of-two scales agree only on a power of two.
  if (!activations.scaled() || activations.scale == &kE8m0) return activations.element == &kE2m1 ? 4 : 256;
  return activations.element == &kE4m3Fnuz ? 224 : max_value(*activations.element);
}

std::optional<std::string> probe_obstacle(const CaseLine& line) {
  if (line.shared != SharedExpert::None || line.latent > 0 || line.zero_experts > 0)
    return "a probe has no shared, latent or zero experts";
  if (std::min(line.hidden, line.intermediate) < 2 * kProbeRun) return "a probe needs widths of at least 32";
  if (line.route == RouteFrom::Router) return "a probe's x is not made for a router's GEMM";
  if (!line.activation.gated && line.data != Data::ProbeActivation) return "it needs a gated activation";
  if ((line.data == Data::ProbeW13Scales || line.data == Data::ProbeW2Scales) &&
      !line.scheme.weights.scaled())
    return "the scheme's weights have no scales";
  if (line.data == Data::ProbeSum && line.top_k() < 2) return "a sum needs top_k of 2 or more";
  return std::nullopt;
}

// Both matrices have several blocks of scales each way, and not as many. Where an activation's scales vary,
// one expert gets more rows than a tile has.
CaseLine standard_probe(const CaseLine& like, Data data) {
  CaseLine line = parse_case_line("experts=4 top_k=1 hidden=384 intermediate=256 tokens=72");
  line.scheme = like.scheme;
  line.static_scales = like.static_scales;
  line.split_scales = like.split_scales;
  line.zero_points = like.zero_points;
  line.ranks = like.ranks;
  line.experts *= std::max<int64_t>(like.ranks, 1);
  line.data = data;
  if (data == Data::ProbeWeight || data == Data::ProbeSum) line.router.top_k = 2;
  if (data == Data::ProbePlain || data == Data::ProbeX || data == Data::ProbeH) {
    line.tokens = 150;
    line.load = Load::One;
  }
  return line;
}

std::shared_ptr<const LayerRecipe> probe_layer(const CaseLine& line) {
  return std::make_shared<ProbeLayer>(line);
}

// Outside the plain probe and the sum's, only one slot has a weight, so that the sum has nothing to round.
float probe_router_weight(const CaseLine& line, Random token, int64_t slot) {
  const int64_t after_main = (slot + token.of("main").below(0, line.top_k())) % line.top_k();
  if (line.data == Data::ProbePlain) return 1;
  if (line.data == Data::ProbeSum && after_main == 1)
    return std::ldexp(1.0F,
                      1 - line.scheme.dtype->mantissa_bits + static_cast<int>(token.below(slot, 4)) - 2);
  if (after_main > 0) return 0;
  if (line.data != Data::ProbeWeight) return 1;
  return std::ldexp(token.gain(0), 1 - static_cast<int>(token.below(1, 8)));
}

}  // namespace moecheck
