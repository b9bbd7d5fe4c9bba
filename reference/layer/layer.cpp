#include "reference/layer/layer.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>

#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/combine.h"
#include "reference/layer/expert_pass.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

// Tokens are taken so many at a time, so that working memory does not grow with the batch.
constexpr int64_t kMostChunkTokens = 1024;
constexpr int64_t kMostChunkValues = int64_t{1} << 27;

using Plan = std::vector<ExpertRoutes>;
using Tokens = std::span<const int64_t>;

std::vector<int64_t> count_up(int64_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

int64_t position(Tokens tokens, int64_t token) {
  return std::ranges::lower_bound(tokens, token) - tokens.begin();
}

// Small experts get a thread each. One that would hold up the others gets all threads instead.
void for_each_expert(const Plan& plan, const std::function<void(const ExpertRoutes&)>& body) {
  constexpr int64_t kRowsToReadWeights = 8;
  int64_t total = 0;
  for (const ExpertRoutes& routes : plan) total += routes.size() + kRowsToReadWeights;
  std::vector<const ExpertRoutes*> small;
  for (const ExpertRoutes& routes : plan) {
    if ((routes.size() + kRowsToReadWeights) * 2 * thread_count() > total) {
      body(routes);
    } else {
      small.push_back(&routes);
    }
  }
  std::ranges::stable_sort(small, std::greater(), &ExpertRoutes::size);
  parallel_for(std::ssize(small), [&](int64_t i) { body(*small[i]); });
}

class LayerRun {
 public:
  LayerRun(const Problem& problem, const Profile& profile, const LayerOptions& options);
  TensorMap run();

 private:
  bool is_separate(const ExpertRoutes& routes) const { return routes.shared() && !spec_.shared_fused; }
  ExpertArithmetic& arithmetic(const ExpertRoutes& routes) { return is_separate(routes) ? shared_ : routed_; }
  Tensor inputs(const ExpertRoutes& routes) const;
  void for_each_chunk(Tokens tokens, const std::function<void(Tokens)>& body) const;
  void measure_x();
  void measure_act();
  void run_chunk(Tokens chunk);
  void sum_token(std::span<const Term> slots, int64_t row);
  void store_stage(std::string_view stage, const ExpertRoutes& routes, std::span<const float> rows);
  void store_deferred_stage(const ExpertPass& pass, const ExpertRoutes& routes, std::vector<float> y);
  void add_derived_stages();
  bool wants(const std::string& stage) const { return options_.stages.contains(stage); }

  const Problem& problem_;
  const Profile& profile_;
  const LayerOptions& options_;
  const LayerSpec spec_;
  const Format& dtype_;
  const Tensor x_;
  const std::vector<int64_t> all_tokens_;
  const std::vector<int64_t> tokens_;
  Routing routing_;
  ExpertArithmetic routed_;
  ExpertArithmetic shared_;
  StageTap tap_;
  TensorMap results_;
};

LayerRun::LayerRun(const Problem& problem, const Profile& profile, const LayerOptions& options)
    : problem_(problem),
      profile_(profile),
      options_(options),
      spec_(layer_spec(problem)),
      dtype_(*spec_.scheme.dtype),
      x_(problem.find("x")),
      all_tokens_(count_up(x_.dim(0))),
      tokens_(options.tokens.value_or(all_tokens_)),
      routed_(expert_arithmetic(profile, spec_, problem, spec_.scheme)),
      shared_(expert_arithmetic(profile, spec_, problem, spec_.shared_scheme.value_or(spec_.scheme))),
      tap_(options.tap ? options.tap : [](std::string_view, const ExpertRoutes&, std::span<float>) {}) {
  LayerSpec routed_as = spec_;
  if (routed_as.router && profile.bias_bf16) routed_as.router->bias_dtype = &kBf16;
  routing_ = options.routing ? *options.routing : layer_routing(routed_as, problem);
  const Shape routes{x_.dim(0), spec_.top_k};
  if (routing_.ids.shape() != routes || routing_.weights.shape() != routes) {
    refuse("the routing has shape {}, but the layer needs {}", to_string(routing_.ids.shape()),
           to_string(routes));
  }
}

TensorMap LayerRun::run() {
  const int64_t rows = std::ssize(tokens_);
  const auto add_stage = [&](const std::string& stage, int64_t width) {
    results_[stage] = Tensor(DType::F32, {rows, spec_.top_k, width});
  };
  if (wants("gemm1")) add_stage("gemm1", spec_.gemm1_width());
  if (wants("act") || wants("act_q") || wants("act_q_scale")) add_stage("act", spec_.intermediate);
  if (wants("gemm2")) add_stage("gemm2", spec_.hidden);
  if (wants("weighted")) add_stage("weighted", spec_.hidden);
  results_["out"] =
      Tensor(profile_.rounds(RoundingPoint::Out) ? dtype_.storage : DType::F32,
             spec_.unsummed ? Shape{rows, spec_.top_k, spec_.hidden} : Shape{rows, spec_.hidden});
  measure_x();
  measure_act();
  for_each_chunk(tokens_, [&](Tokens chunk) { run_chunk(chunk); });
  add_derived_stages();
  std::erase_if(results_, [&](const auto& entry) { return entry.first != "out" && !wants(entry.first); });
  return std::move(results_);
}

// The routes' rows of x, before quantization.
Tensor LayerRun::inputs(const ExpertRoutes& routes) const {
  Tensor rows = x_.gather(routes.tokens);
  if (spec_.weight_on != WeightOn::Input || routes.shared()) return rows;
  const std::vector<float> weights = route_weights(profile_, dtype_, routes.weights);
  std::vector<float> values = to_floats(rows);
  for (size_t i = 0; i < values.size(); ++i) values[i] *= weights[i / spec_.hidden];
  return encode_all(dtype_, rows.shape(), values);
}

void LayerRun::for_each_chunk(Tokens tokens, const std::function<void(Tokens)>& body) const {
  const int64_t values_per_token = (spec_.top_k + 1) * std::max(spec_.hidden, spec_.gemm1_width());
  const auto size =
      static_cast<size_t>(std::clamp<int64_t>(kMostChunkValues / values_per_token, 1, kMostChunkTokens));
  for (size_t first = 0; first < tokens.size(); first += size)
    body(tokens.subspan(first, std::min(size, tokens.size() - first)));
}

// A dynamic per-tensor scale depends on the whole call, also when only some tokens are computed.
void LayerRun::measure_x() {
  if (!routed_.x.needs_tensor_amax() && !shared_.x.needs_tensor_amax()) return;
  const std::span<const int32_t> ids = routing_.ids.values<int32_t>();
  const std::vector<float> weights = route_weights(profile_, dtype_, to_floats(routing_.weights));
  float weighted_amax = 0;
  for (const int64_t token : all_tokens_) {
    const float amax = largest_magnitude(to_floats(x_[token]));
    shared_.x.tensor_amax = std::max(shared_.x.tensor_amax, amax);
    for (int64_t route = token * spec_.top_k; route < (token + 1) * spec_.top_k; ++route) {
      if (ids[route] < 0 || ids[route] >= spec_.experts) continue;
      weighted_amax = std::fmax(weighted_amax, round_to(dtype_, amax * std::fabs(weights[route])));
    }
  }
  const bool weighted = spec_.weight_on == WeightOn::Input;
  routed_.x.tensor_amax =
      std::max(weighted ? weighted_amax : 0, !weighted || spec_.shared_fused ? shared_.x.tensor_amax : 0);
}

void LayerRun::measure_act() {
  if (!routed_.act.needs_tensor_amax() && !shared_.act.needs_tensor_amax()) return;
  std::mutex mutex;
  for_each_chunk(all_tokens_, [&](Tokens chunk) {
    for_each_expert(plan_routes(spec_, problem_, routing_, chunk), [&](const ExpertRoutes& routes) {
      ExpertArithmetic& steps = arithmetic(routes);
      if (!steps.act.needs_tensor_amax()) return;
      const ExpertPass pass(spec_, profile_, steps, routes, load_expert(spec_, problem_, routes.local), tap_);
      const float amax = largest_magnitude(pass.activations(steps.x(inputs(routes))));
      const std::scoped_lock lock(mutex);
      steps.act.tensor_amax = std::max(steps.act.tensor_amax, amax);
    });
  });
}

void LayerRun::run_chunk(Tokens chunk) {
  const Plan plan = plan_routes(spec_, problem_, routing_, chunk);
  const bool quantized_once = spec_.weight_on != WeightOn::Input;
  const Matrix x = quantized_once ? routed_.x(x_.gather(chunk)) : Matrix();
  const StageTap observe = [&](std::string_view stage, const ExpertRoutes& routes, std::span<float> rows) {
    tap_(stage, routes, rows);
    store_stage(stage, routes, rows);
  };

  const int64_t slots = spec_.top_k + 1;
  std::vector<Term> terms(chunk.size() * slots);
  std::vector<std::vector<float>> outputs(plan.size());
  for_each_expert(plan, [&](const ExpertRoutes& routes) {
    std::vector<int64_t> rows(routes.size());
    std::ranges::transform(routes.tokens, rows.begin(),
                           [&](int64_t token) { return position(chunk, token); });
    const ExpertArithmetic& steps = arithmetic(routes);
    const ExpertPass pass(spec_, profile_, steps, routes, load_expert(spec_, problem_, routes.local),
                          observe);
    const std::vector<float> h = pass.activations(
        quantized_once && !is_separate(routes) ? gather_rows(x, rows) : steps.x(inputs(routes)));
    const std::vector<float>& y = outputs[&routes - plan.data()] = pass.outputs(h);
    for (int64_t i = 0; i < routes.size(); ++i) {
      terms[rows[i] * slots + routes.slots[i]] = {std::span(y).subspan(i * spec_.hidden, spec_.hidden),
                                                  pass.pending_weight(i), routes.id};
    }
    if (wants("gemm2") && pass.skips_gemm2()) store_stage("gemm2", routes, pass.unweighted_outputs(h));
    if (wants("weighted") && pass.defers_weight()) store_deferred_stage(pass, routes, y);
  });

  const int64_t first_row = position(tokens_, chunk.front());
  parallel_for(std::ssize(chunk),
               [&](int64_t i) { sum_token(std::span(terms).subspan(i * slots, slots), first_row + i); });
}

// `slots` ends with the shared expert's. Those without a route have no values.
void LayerRun::sum_token(std::span<const Term> slots, int64_t row) {
  Tensor out = results_.at("out")[row];
  std::vector<float> values(out.size());
  if (spec_.unsummed) {
    for (int64_t slot = 0; slot < spec_.top_k; ++slot)
      std::ranges::copy(slots[slot].values, values.begin() + slot * spec_.hidden);
  } else {
    const bool separate = !spec_.shared_fused && !slots.back().values.empty();
    std::vector<Term> routes(slots.begin(), slots.end() - (separate ? 1 : 0));
    std::erase_if(routes, [](const Term& term) { return term.values.empty(); });
    combine(profile_, dtype_, routes, separate ? &slots.back() : nullptr, values);
  }
  const Tensor encoded = encode_all(float_format(out.dtype()), out.shape(), values);
  std::ranges::copy(encoded.bytes(), out.mutable_bytes().begin());
}

void LayerRun::store_stage(std::string_view stage, const ExpertRoutes& routes, std::span<const float> rows) {
  const auto found = results_.find(stage);
  if (found == results_.end() || routes.shared()) return;
  const int64_t width = found->second.dim(-1);
  const std::span<float> stored = found->second.mutable_values<float>();
  for (int64_t i = 0; i < routes.size(); ++i) {
    const int64_t route = position(tokens_, routes.tokens[i]) * spec_.top_k + routes.slots[i];
    std::ranges::copy(rows.subspan(i * width, width), stored.begin() + route * width);
  }
}

// The sum never forms these products, so the stage shows them rounded to fp32.
void LayerRun::store_deferred_stage(const ExpertPass& pass, const ExpertRoutes& routes,
                                    std::vector<float> y) {
  for (size_t i = 0; i < y.size(); ++i) y[i] *= pass.pending_weight(static_cast<int64_t>(i) / spec_.hidden);
  store_stage("weighted", routes, y);
}

void LayerRun::add_derived_stages() {
  const auto add_quantized = [&](const std::string& stage, const InputQuantizer& quantizer,
                                 const Tensor& values) {
    if (quantizer.active())
      results_.merge(write_activation(quantizer(values), stage, quantizer.quantization));
  };
  if (wants("logits") && spec_.router)
    results_["logits"] = router_logits(*spec_.router, problem_).gather(tokens_);
  if (wants("topk_ids")) results_["topk_ids"] = routing_.ids.gather(tokens_);
  if (wants("topk_weights")) results_["topk_weights"] = routing_.weights.gather(tokens_);
  if ((wants("x_q") || wants("x_q_scale")) && spec_.weight_on != WeightOn::Input)
    add_quantized("x_q", routed_.x, x_.gather(tokens_));
  if (wants("act_q") || wants("act_q_scale")) {
    add_quantized("act_q", routed_.act,
                  results_.at("act").reshaped({std::ssize(tokens_) * spec_.top_k, spec_.intermediate}));
  }
}

}  // namespace

TensorMap run_layer(const Problem& problem, const Profile& profile, const LayerOptions& options) {
  return LayerRun(problem, profile, options).run();
}

}  // namespace moecheck
