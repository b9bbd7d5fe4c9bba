#include "harness/verdicts/bound/stages.h"

#include "harness/verdicts/bound/choice_fit.h"
#include "harness/verdicts/compare.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

constexpr std::array<std::string_view, 4> kBoundedStages{"gemm1", "act", "gemm2", "weighted"};
// This only names the stage of a case that has already failed, so it cannot raise a false alarm.
constexpr double kElementReach = 8;
constexpr Interval kAnything{-kUnbounded, std::numeric_limits<float>::quiet_NaN(), kUnbounded};

// The legal values of the stages that a backend exposes, [tokens, K, width].
class StageBounds {
 public:
  StageBounds(const BoundedLayer& layer, std::span<const int64_t> tokens) : layer_(layer), tokens_(tokens) {
    for (const std::string_view stage : kBoundedStages) {
      if (const Tensor actual = find_tensor(layer.submission.outputs, stage)) {
        legal_[stage].assign(tokens.size() * layer.spec.top_k * actual.dim(-1), kAnything);
      }
    }
  }

  void add(const ExpertRoutes& routes, const QuantizerChoice& choice);
  std::optional<Mismatch> first_mismatch() const;

 private:
  void store(std::string_view stage, const ExpertRoutes& routes, int64_t route,
             std::span<const Interval> values);
  void add_second_half(const ExpertRoutes& routes, const HiddenRows& hidden, const InputQuantizer& quantizer);

  const BoundedLayer& layer_;
  std::span<const int64_t> tokens_;
  std::map<std::string_view, std::vector<Interval>> legal_;
};

void StageBounds::store(std::string_view stage, const ExpertRoutes& routes, int64_t route,
                        std::span<const Interval> values) {
  const auto found = legal_.find(stage);
  if (found == legal_.end()) return;
  const int64_t row = std::ranges::lower_bound(tokens_, routes.tokens[route]) - tokens_.begin();
  std::ranges::copy(
      values, found->second.begin() + (row * layer_.spec.top_k + routes.slots[route]) * std::ssize(values));
}

void StageBounds::add(const ExpertRoutes& routes, const QuantizerChoice& choice) {
  const HiddenRows hidden = bound_hidden(layer_, routes, {choice}, true).front();
  const int64_t cols = layer_.spec.gemm1_width();
  for (int64_t route = 0; route < routes.size(); ++route) {
    if (hidden.unbounded[route] != 0) continue;
    store("gemm1", routes, route, std::span(hidden.z).subspan(route * cols, cols));
    store("act", routes, route, std::span(hidden.h).subspan(route * hidden.width, hidden.width));
  }
  // Under a dynamic per-tensor scale these few tokens do not say how h is quantized.
  const InputQuantizer quantizer = layer_.act_quantizer(routes, choice);
  if (!quantizer.needs_tensor_amax()) add_second_half(routes, hidden, quantizer);
}

void StageBounds::add_second_half(const ExpertRoutes& routes, const HiddenRows& hidden,
                                  const InputQuantizer& quantizer) {
  const UncertainRows results = bound_routes(layer_, routes, {{hidden, quantizer}}, 0).front();
  std::vector<Interval> values(results.width);
  for (int64_t route = 0; route < routes.size(); ++route) {
    std::ranges::transform(results[route], values.begin(), [](const Uncertain& y) {
      const double radius = kElementReach * std::sqrt(y.variance) + y.slack + std::fabs(y.lean);
      return Interval::point(static_cast<float>(y.value)).widened(static_cast<float>(radius));
    });
    store("weighted", routes, route, values);
    const float weight = layer_.weight_on(routes) == WeightOn::Output ? layer_.weight(routes, route).mid : 1;
    for (Interval& value : values) value = (value * Interval::point(1 / weight)).with_fp32_error();
    store("gemm2", routes, route, values);
  }
}

std::optional<Mismatch> StageBounds::first_mismatch() const {
  for (const std::string_view stage : kBoundedStages) {
    const auto found = legal_.find(stage);
    if (found == legal_.end()) continue;
    const std::vector<Interval>& legal = found->second;
    const Tensor actual = require_tensor(layer_.submission.outputs, stage).gather(tokens_);
    std::vector<float> expected(legal.size());
    std::vector<uint8_t> wrong(legal.size());
    const auto values = actual.values<float>();
    for (size_t i = 0; i < legal.size(); ++i) {
      expected[i] = legal[i].mid;
      // A backend may show a value before it rounds it, or after.
      wrong[i] = legal[i].finite() &&
                 !layer_.dtype.round(legal[i], Rounds::Always).contains(layer_.dtype.round(values[i]));
    }
    const Comparison comparison{std::string(stage), &kF32, f32_tensor(actual.shape(), expected), actual,
                                std::vector(tokens_.begin(), tokens_.end())};
    if (auto mismatch = mismatch_at(comparison, wrong)) return mismatch;
  }
  return std::nullopt;
}

std::optional<Mismatch> trace(const BoundedLayer& layer, std::span<const int64_t> tokens,
                              const QuantizerChoice& choice) {
  StageBounds bounds(layer, tokens);
  const std::vector<ExpertRoutes> plan = layer.plan(tokens);
  parallel_for(std::ssize(plan), [&](int64_t entry) {
    if (!plan[entry].shared()) bounds.add(plan[entry], choice);
  });
  return bounds.first_mismatch();
}

// A fault in GEMM2 can make a wrong quantizer the nearest at `out`, and so seem to lie in GEMM1.
QuantizerChoice furthest_choice(const BoundedLayer& layer, std::span<const int64_t> token) {
  std::optional<std::pair<int64_t, int64_t>> furthest;
  QuantizerChoice best;
  for (const ChoiceFit& result : fit_choices(layer, token, layer.choices(), kFewestDraws)) {
    const std::optional<Mismatch> mismatch = trace(layer, token, result.choices.front());
    if (!mismatch) return result.choices.front();
    const std::pair<int64_t, int64_t> reached{
        std::ranges::find(kBoundedStages, mismatch->stage) - kBoundedStages.begin(), -count_wrong(*mismatch)};
    if (furthest && reached <= *furthest) continue;
    furthest = reached;
    best = result.choices.front();
  }
  return best;
}

}  // namespace

std::optional<Mismatch> first_stage_out_of_bounds(const BoundedLayer& layer, std::span<const int64_t> tokens,
                                                  int64_t wrong_token) {
  const auto exposed = [&](std::string_view stage) { return layer.submission.outputs.contains(stage); };
  if (std::ranges::none_of(kBoundedStages, exposed)) return std::nullopt;
  return trace(layer, tokens, furthest_choice(layer, {&wrong_token, 1}));
}

}  // namespace moecheck
