#include "harness/judge/row_screen.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "harness/verdicts/float_rows.h"
#include "reference/core/overloaded.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer_plan.h"
#include "reference/layer/token_pass.h"

namespace moecheck {
namespace {

// With m of I channels and C columns, the slope of a right row has a deviation of sqrt(I / (m C)). This value
// of m C / I makes that 0.1, so that a lost or misplaced row stands 10 deviations out.
constexpr int64_t kLeastProjection = 100;
// More channels are taken while they cost less than this. With all of them, an error of a few percent shows.
constexpr double kAffordableProducts = 2e10;
constexpr int64_t kMostColumns = 2048;
constexpr int64_t kMostEstimates = int64_t{1} << 26;
constexpr int64_t kRoutesPerTask = 64;
constexpr int64_t kSuspectsPerScore = 8;

// The part of an expert that makes some channels, and takes them to some columns.
struct ExpertSlice {
  FloatRows w13;
  FloatRows w2;
  std::vector<float> b13;
  std::vector<float> b2;
};

FloatRows affine(const FloatRows& rows, const FloatRows& matrix, std::span<const float> bias) {
  FloatRows result(rows.rows(), matrix.rows());
  dot_rows(rows, matrix, result);
  for (int64_t i = 0; i < result.rows(); ++i)
    std::ranges::transform(result[i], bias, result[i].begin(), std::plus());
  return result;
}

struct Suspicion {
  double slope = 0;     // its distance from 1, in deviations
  double residual = 0;  // relative to the estimate
};

class RowScreen {
 public:
  explicit RowScreen(const Submission& submission)
      : problem_(submission.test_case.problem),
        spec_(layer_spec(problem_)),
        plan_(plan_layer(problem_, submission.profile)),
        x_(problem_.find("x")),
        routed_x_(
            plan_.before_routes.empty() ? x_ : run_token_steps(plan_.before_routes, *spec_.scheme.dtype, x_)),
        out_(submission.outputs.at("out")),
        slots_(spec_.unsummed ? spec_.top_k : 1),
        width_(spec_.hidden),
        columns_(spec_.latent ? width_
                              : std::clamp<int64_t>(kMostEstimates / (x_.dim(0) * slots_), 1,
                                                    std::min(spec_.hidden, kMostColumns))),
        estimates_(x_.dim(0) * slots_ * columns_) {
    const std::vector<ExpertRoutes> plan =
        plan_.with_factors(plan_routes(spec_, problem_, submission.routing.value(), count_up(x_.dim(0))));
    double products = 1;
    for (const ExpertRoutes& routes : plan)
      products += static_cast<double>(routes.size() * spec_.intermediate * (2 * spec_.hidden + columns_));
    const double share = std::max(static_cast<double>(kLeastProjection) / static_cast<double>(columns_),
                                  kAffordableProducts / products);
    // A norm needs the size of the whole sum.
    const bool whole = spec_.latent && spec_.latent->norm_eps;
    const auto add = [&](const ExpertRoutes& routes) {
      add_expert(routes, whole ? 1 : std::min(share, 1.0));
    };
    const auto separate =
        std::ranges::find_if(plan, [&](const ExpertRoutes& routes) { return is_separate(spec_, routes); });
    std::for_each(plan.begin(), separate, add);
    add_zero_experts(zero_routes(spec_, submission.routing.value(), count_up(x_.dim(0))));
    if (!plan_.after_sum.empty()) finish_routed();
    std::for_each(separate, plan.end(), add);
  }

  Suspicion suspicion_of(int64_t token) const {
    constexpr double kInfinite = std::numeric_limits<double>::infinity();
    const std::vector<float> row = to_floats(out_[token]);
    if (!std::ranges::all_of(row, [](float value) { return std::isfinite(value); }))
      return {kInfinite, kInfinite};
    double along = 0;
    double estimate_squares = 0;
    double error_squares = 0;
    for (int64_t i = 0; i < slots_ * columns_; ++i) {
      const double estimate = estimates_[token * slots_ * columns_ + i];
      const double error = row[i / columns_ * width_ + column_at(i % columns_)] - estimate;
      along += error * estimate;
      estimate_squares += estimate * estimate;
      error_squares += error * error;
    }
    if (!(error_squares > 0) || !std::isfinite(estimate_squares)) return {};
    if (estimate_squares == 0) return {0, kInfinite};
    return {std::abs(along) / std::sqrt(estimate_squares * error_squares), error_squares / estimate_squares};
  }

 private:
  int64_t column_at(int64_t index) const { return (index + 1) * width_ / columns_ - 1; }

  void add_zero_experts(const ExpertRoutes& routes) {
    for (int64_t i = 0; i < routes.size(); ++i) {
      const std::vector<float> x = to_floats(x_[routes.tokens[i]]);
      for (int64_t j = 0; j < columns_; ++j)
        estimates_[routes.tokens[i] * columns_ + j] += routes.weights[i] * x[column_at(j)];
    }
  }

  void finish_routed() {
    const Tensor sums = f32_tensor({x_.dim(0), columns_}, estimates_);
    estimates_ = to_floats(run_token_steps(plan_.after_sum, *spec_.scheme.dtype, sums));
    if (spec_.latent) columns_ = width_ = spec_.model_hidden();
  }

  ExpertSlice slice_of(const Expert& expert, double share) const {
    const int64_t width = expert.w2.cols;
    const auto channels = static_cast<int64_t>(std::ceil(share * static_cast<double>(width)));
    const int64_t rows = spec_.activation.gated ? 2 * channels : channels;
    const auto row_at = [&](int64_t i) { return i / channels * width + i % channels * width / channels; };
    ExpertSlice slice{FloatRows(rows, expert.w13.cols), FloatRows(columns_, channels),
                      std::vector<float>(rows), std::vector<float>(columns_)};
    parallel_for(rows, [&](int64_t i) {
      dequantize_row(expert.w13, row_at(i), slice.w13[i]);
      if (!expert.b13.empty()) slice.b13[i] = expert.b13[row_at(i)];
    });
    parallel_for(columns_, [&](int64_t i) {
      std::vector<float> whole(width);
      dequantize_row(expert.w2, column_at(i), whole);
      for (int64_t channel = 0; channel < channels; ++channel) slice.w2[i][channel] = whole[row_at(channel)];
      if (!expert.b2.empty()) slice.b2[i] = expert.b2[column_at(i)];
    });
    return slice;
  }

  // The weighted results of some routes, from `first` on.
  FloatRows estimate(const ExpertSlice& slice, const ExpertRoutes& routes, int64_t first) const {
    const int64_t count = std::min(kRoutesPerTask, routes.size() - first);
    FloatRows rows(count, slice.w13.cols());
    for (int64_t i = 0; i < count; ++i)
      std::ranges::copy(to_floats((is_separate(spec_, routes) ? x_ : routed_x_)[routes.tokens[first + i]]),
                        rows.data(i));
    const auto weigh = [&] {
      for (int64_t i = 0; i < count; ++i) {
        for (float& value : rows[i]) value *= routes.weights[first + i];
      }
    };
    // An estimate neither quantizes nor rounds.
    const Overloaded apply{[&](const step::WeighInput&) { weigh(); },
                           [](const step::Quantize&) {},
                           [&](const step::Multiply& step) {
                             rows = step.half == Half::First ? affine(rows, slice.w13, slice.b13)
                                                             : affine(rows, slice.w2, slice.b2);
                           },
                           [&](const step::WeighGemm1&) { weigh(); },
                           [](const step::Requantize&) {},
                           [&](const step::Activate& step) {
                             FloatRows h(count, slice.w2.cols());
                             const ActivationMath math =
                                 ActivationMath().with(ActivationKind::Silu, "divide");
                             for (int64_t i = 0; i < count; ++i)
                               activate(step.activation, {math}, rows[i], h[i]);
                             rows = std::move(h);
                           },
                           [&](const step::WeighAct&) { weigh(); },
                           [&](const step::WeighOutput&) { weigh(); },
                           [](const step::Store&) {}};
    for (const RouteStep& next : plan_.of(routes).steps) std::visit(apply, next);
    return rows;
  }

  // Routes are added in their order, so that the number of threads changes no bit.
  void add_expert(const ExpertRoutes& routes, double share) {
    const ExpertSlice slice = slice_of(load_expert(spec_, problem_, routes.local), share);
    const int64_t wave = kRoutesPerTask * 4 * thread_count();
    for (int64_t first = 0; first < routes.size(); first += wave) {
      const int64_t count = std::min(wave, routes.size() - first);
      std::vector<FloatRows> parts(ceil_div(count, kRoutesPerTask));
      parallel_for(std::ssize(parts),
                   [&](int64_t i) { parts[i] = estimate(slice, routes, first + i * kRoutesPerTask); });
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = routes.tokens[first + i] * slots_ + routes.slots[first + i] % slots_;
        const std::span<const float> part = parts[i / kRoutesPerTask][i % kRoutesPerTask];
        for (int64_t j = 0; j < columns_; ++j) estimates_[row * columns_ + j] += part[j];
      }
    }
  }

  const Problem& problem_;
  const LayerSpec& spec_;
  const LayerPlan plan_;
  const Tensor x_;
  const Tensor routed_x_;
  const Tensor out_;
  const int64_t slots_;
  int64_t width_;
  int64_t columns_;  // evenly spread; all, if a projection follows
  std::vector<float> estimates_;
};

}  // namespace

std::vector<int64_t> suspect_tokens(const Submission& submission, std::span<const int64_t> sample) {
  const RowScreen screen(submission);
  std::vector<Suspicion> suspicions(submission.outputs.at("out").dim(0));
  parallel_for(std::ssize(suspicions),
               [&](int64_t token) { suspicions[token] = screen.suspicion_of(token); });
  std::vector<int64_t> others;
  for (int64_t token = 0; token < std::ssize(suspicions); ++token) {
    if (!std::ranges::binary_search(sample, token)) others.push_back(token);
  }
  auto chosen_end = others.begin();
  for (const auto score : {&Suspicion::slope, &Suspicion::residual}) {
    const auto first =
        std::exchange(chosen_end, chosen_end + std::min(kSuspectsPerScore, others.end() - chosen_end));
    std::ranges::partial_sort(first, chosen_end, others.end(), {},
                              [&](int64_t token) { return std::pair(-(suspicions[token].*score), token); });
  }
  return {others.begin(), chosen_end};
}

}  // namespace moecheck
