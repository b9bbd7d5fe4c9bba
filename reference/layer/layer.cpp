#include "reference/layer/layer.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/expert_pass.h"
#include "reference/layer/loader.h"
#include "reference/layer/stream_k.h"
#include "reference/layer/token_pass.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

// Tokens are taken so many at a time, so that working memory does not grow with the batch.
constexpr int64_t kMostChunkTokens = 1024;
constexpr int64_t kMostChunkValues = int64_t{1} << 27;

using Tokens = std::span<const int64_t>;

int64_t position(Tokens tokens, int64_t token) {
  return std::ranges::lower_bound(tokens, token) - tokens.begin();
}

std::vector<int64_t> positions(Tokens chunk, const ExpertRoutes& routes) {
  std::vector<int64_t> rows(routes.size());
  std::ranges::transform(routes.tokens, rows.begin(), [&](int64_t token) { return position(chunk, token); });
  return rows;
}

// Small experts get a thread each. One that would hold up the others gets all threads instead.
void for_each_expert(const std::vector<ExpertRoutes>& plan,
                     const std::function<void(const ExpertRoutes&)>& body) {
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

// What the routed experts take of some tokens.
struct ChunkInputs {
  Tokens tokens;
  Tensor rows;
  std::optional<Matrix> quantized;  // if all the routes of a token get the same codes
};

class LayerRun {
 public:
  LayerRun(const Problem& problem, const Profile& profile, const LayerOptions& options);

  TensorMap run();

 private:
  TensorAmax& amax_of(const ExpertRoutes& routes) { return amax_.at(scale_group(spec_, routes)); }
  InputQuantizer routed_quantizer(Half half) const;
  Tensor routed_inputs(Tokens tokens) const;
  ChunkInputs inputs_of(Tokens chunk) const;
  std::vector<float> run_expert(ExpertPass& pass, std::span<const RouteStep> steps,
                                const ExpertRoutes& routes, const ChunkInputs& inputs) const;
  std::vector<ExpertRoutes> dispatch(Tokens chunk) const;
  Expert load(const ExpertRoutes& routes) const;
  void for_each_chunk(Tokens tokens, const std::function<void(Tokens)>& body) const;
  void measure_x();
  void measure_x_of_ranks();
  void measure_act();
  void run_chunk(Tokens chunk);
  Tensor finish_routed(std::span<Term> terms) const;
  void sum_token(std::span<const Term> slots, int64_t row);
  void store_stage(Stage stage, const ExpertRoutes& routes, std::span<const float> rows);
  void add_derived_stages();
  bool wants(const std::string& stage) const { return options_.stages.contains(stage); }

  const Problem& problem_;
  const Profile& profile_;
  const LayerOptions& options_;
  const LayerSpec& spec_;
  const LayerPlan plan_;
  const Format& dtype_;
  const Tensor x_;
  const std::vector<int64_t> all_tokens_;
  const std::vector<int64_t> tokens_;
  Routing routing_;
  std::vector<TensorAmax> amax_;  // by scale_group()
  TensorMap results_;
};

LayerRun::LayerRun(const Problem& problem, const Profile& profile, const LayerOptions& options)
    : problem_(problem),
      profile_(profile),
      options_(options),

      spec_(layer_spec(problem)),
      plan_(plan_layer(problem, profile)),
      dtype_(*spec_.scheme.dtype),
      x_(problem.find("x")),
      all_tokens_(count_up(x_.dim(0))),
      tokens_(options.tokens.value_or(all_tokens_)),
      amax_(scale_groups(spec_), {0.0F, 0.0F}) {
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
             spec_.unsummed ? Shape{rows, spec_.top_k, spec_.hidden} : Shape{rows, spec_.model_hidden()});
  measure_x();
  measure_act();
  for_each_chunk(tokens_, [&](Tokens chunk) { run_chunk(chunk); });
  add_derived_stages();
  std::erase_if(results_, [&](const auto& entry) { return entry.first != "out" && !wants(entry.first); });
  return std::move(results_);
}

InputQuantizer LayerRun::routed_quantizer(Half half) const {
  InputQuantizer quantizer = plan_.routed.quantizer(half);
  quantizer.tensor_amax = amax_.back().at(static_cast<size_t>(half)).value();
  return quantizer;
}

Tensor LayerRun::routed_inputs(Tokens tokens) const {
  Tensor x = std::ssize(tokens) == x_.dim(0) ? x_ : x_.gather(tokens);
  if (plan_.before_routes.empty()) return x;
  const Tensor rows = run_token_steps(plan_.before_routes, dtype_, x);
  return encode_all(dtype_, rows.shape(), rows.values<float>());
}

ChunkInputs LayerRun::inputs_of(Tokens chunk) const {
  ChunkInputs inputs{chunk, routed_inputs(chunk)};
  if (options_.quantized_x) {
    inputs.quantized = gather_rows(*options_.quantized_x, chunk);
  } else if (plan_.routed.before(Half::First).empty() && !options_.hooks.quantize &&
             spec_.rank_scales() != RankScales::Own) {
    inputs.quantized = routed_quantizer(Half::First)(inputs.rows);
  }
  return inputs;
}

std::vector<float> LayerRun::run_expert(ExpertPass& pass, std::span<const RouteStep> steps,
                                        const ExpertRoutes& routes, const ChunkInputs& inputs) const {
  if (is_separate(spec_, routes)) return pass.run(steps, to_floats(x_.gather(routes.tokens)));
  const std::vector<int64_t> rows = positions(inputs.tokens, routes);
  return inputs.quantized ? pass.run(steps.subspan(1), gather_rows(*inputs.quantized, rows))
                          : pass.run(steps, to_floats(inputs.rows.gather(rows)));
}

std::vector<ExpertRoutes> LayerRun::dispatch(Tokens chunk) const {
  std::vector<ExpertRoutes> experts = plan_.with_factors(plan_routes(spec_, problem_, routing_, chunk));
  if (options_.hooks.dispatch) options_.hooks.dispatch(chunk, experts);
  if (profile_.gemm1.stream_k || profile_.gemm2.stream_k) place_routes(spec_, problem_, routing_, experts);
  for (ExpertRoutes& routes : experts)
    routes.weights = route_weights(profile_, dtype_, std::move(routes.weights));
  return experts;
}

Expert LayerRun::load(const ExpertRoutes& routes) const {
  Expert expert = load_expert(spec_, problem_, routes.local);
  if (options_.hooks.load) options_.hooks.load(routes, expert);
  return expert;
}

void LayerRun::for_each_chunk(Tokens tokens, const std::function<void(Tokens)>& body) const {
  const int64_t values_per_token = (spec_.top_k + 1) * std::max(spec_.hidden, spec_.gemm1_width());
  const int64_t usual = std::clamp<int64_t>(kMostChunkValues / values_per_token, 1, kMostChunkTokens);
  const auto size =
      static_cast<size_t>(options_.hooks.chunk_tokens > 0 ? options_.hooks.chunk_tokens : usual);
  for (size_t first = 0; first < tokens.size(); first += size)
    body(tokens.subspan(first, std::min(size, tokens.size() - first)));
}

// A dynamic per-tensor scale depends on the whole call, also when only some tokens are computed. With the
// weight on the input, it covers the routes of every rank.
void LayerRun::measure_x() {
  if (!plan_.needs_tensor_amax(Half::First)) return;
  if (spec_.rank_scales() == RankScales::Own) return measure_x_of_ranks();
  const std::span<const int32_t> ids = routing_.ids.values<int32_t>();
  const std::vector<float> weights = route_weights(profile_, dtype_, to_floats(routing_.weights));
  const bool weighted = plan_.routed.weighs_input();
  float shared = 0;
  float routed = 0;
  const Tensor inputs = routed_inputs(all_tokens_);
  for (const int64_t token : all_tokens_) {
    shared = std::max(shared, largest_magnitude(to_floats(x_[token])));
    const float amax = largest_magnitude(to_floats(inputs[token]));
    if (!weighted || spec_.shared_fused) routed = std::max(routed, amax);
    for (int64_t route = token * spec_.top_k; weighted && route < (token + 1) * spec_.top_k; ++route) {
      if (ids[route] < 0 || ids[route] >= spec_.experts) continue;
      routed = std::fmax(routed, round_to(dtype_, amax * std::fabs(weights[route])));
    }
  }
  amax_.back().front() = routed;
  amax_.front().front() = shared;
}

void LayerRun::measure_x_of_ranks() {
  for (const ExpertRoutes& routes : plan_routes(spec_, problem_, routing_, all_tokens_)) {
    if (routes.shared()) continue;
    std::optional<float>& amax = amax_of(routes).front();
    for (const int64_t token : routes.tokens)
      amax = std::max(amax.value(), largest_magnitude(to_floats(routed_inputs({&token, 1}))));
  }
}

void LayerRun::measure_act() {
  if (!plan_.needs_tensor_amax(Half::Second)) return;
  std::mutex mutex;
  for_each_chunk(all_tokens_, [&](Tokens chunk) {
    const ChunkInputs inputs = inputs_of(chunk);
    for_each_expert(dispatch(chunk), [&](const ExpertRoutes& routes) {
      const ExpertPlan& expert = plan_.of(routes);
      if (!expert.quantizer(Half::Second).needs_tensor_amax()) return;
      TensorAmax& amax = amax_of(routes);
      ExpertPass pass(spec_, routes, load(routes), options_, {amax.front()});
      const float largest = largest_magnitude(run_expert(pass, expert.before(Half::Second), routes, inputs));
      const std::scoped_lock lock(mutex);
      amax.back() = std::max(amax.back().value(), largest);
    });
  });
}

void LayerRun::run_chunk(Tokens chunk) {
  const std::vector<ExpertRoutes> experts = dispatch(chunk);
  const ChunkInputs inputs = inputs_of(chunk);
  const int64_t slots = spec_.top_k + 1;
  std::vector<Term> terms(chunk.size() * slots);
  std::vector<std::vector<float>> outputs(experts.size());
  for_each_expert(experts, [&](const ExpertRoutes& routes) {
    if (routes.size() == 0) return;
    const std::vector<int64_t> rows = positions(chunk, routes);
    const StageSink sink{
        [&](Stage stage) { return !routes.shared() && results_.contains(kStageNames.name(stage)); },
        [&](Stage stage, std::span<const float> values) { store_stage(stage, routes, values); }};
    ExpertPass pass(spec_, routes, load(routes), options_, amax_of(routes), sink);
    const std::vector<float>& y = outputs[&routes - experts.data()] =
        run_expert(pass, plan_.of(routes).steps, routes, inputs);
    const int64_t width = std::ssize(y) / routes.size();
    for (int64_t i = 0; i < routes.size(); ++i)
      terms[rows[i] * slots + routes.slots[i]] = {std::span(y).subspan(i * width, width),
                                                  pass.pending_weight(i), routes.id, routes.slots[i],
                                                  routes.rank};
  });
  const ExpertRoutes zero = zero_routes(spec_, routing_, chunk);
  const std::vector<float> zero_rows = to_floats(x_.gather(zero.tokens));
  const std::vector<float> zero_weights = route_weights(profile_, dtype_, zero.weights);
  for (int64_t i = 0; i < zero.size(); ++i) {
    terms[position(chunk, zero.tokens[i]) * slots + zero.slots[i]] = {
        std::span(zero_rows).subspan(i * spec_.hidden, spec_.hidden), zero_weights[i], zero.id,
        zero.slots[i]};
  }
  const auto slots_of = [&](int64_t i) { return std::span(terms).subspan(i * slots, slots); };
  if (profile_.zero_experts_last && !spec_.unsummed) {
    const auto is_routed = [&](const Term& term) { return term.expert != zero.id; };
    for (int64_t i = 0; i < std::ssize(chunk); ++i)
      std::ranges::stable_partition(slots_of(i).first(spec_.top_k), is_routed);
  }
  if (const auto& hook = options_.hooks.before_sum)
    parallel_for(std::ssize(chunk), [&](int64_t i) { hook(chunk[i], i, slots_of(i)); });
  const Tensor routed = plan_.after_sum.empty() ? Tensor() : finish_routed(terms);
  const int64_t first_row = position(tokens_, chunk.front());
  parallel_for(std::ssize(chunk), [&](int64_t i) { sum_token(slots_of(i), first_row + i); });
}

// Runs the steps after the sum. Each token's routes are replaced by one term, which points into the result.
Tensor LayerRun::finish_routed(std::span<Term> terms) const {
  const int64_t slots = spec_.top_k + 1;
  const int64_t count = std::ssize(terms) / slots;
  Profile in_fp32 = profile_;
  in_fp32.round.erase(RoundingPoint::Out);
  const Tensor sums(DType::F32, {count, spec_.hidden});
  parallel_for(count, [&](int64_t i) {
    std::vector<Term> routes;
    for (Term& term : terms.subspan(i * slots, spec_.shared_fused ? slots : spec_.top_k)) {
      if (!term.values.empty()) routes.push_back(std::exchange(term, {}));
    }
    combine(in_fp32, dtype_, routes, nullptr, sums[i].mutable_values<float>());
  });
  Tensor routed = run_token_steps(plan_.after_sum, dtype_, sums);
  for (int64_t i = 0; i < count; ++i)
    terms[i * slots] = {routed.values<float>().subspan(i * routed.dim(1), routed.dim(1))};
  return routed;
}

// `slots` ends with the shared expert's. Those without a route have no values.
void LayerRun::sum_token(std::span<const Term> slots, int64_t row) {
  Tensor out = results_.at("out")[row];
  std::vector<float> values(out.size());
  if (spec_.unsummed) {
    for (int64_t slot = 0; slot < spec_.top_k; ++slot) {
      std::ranges::transform(slots[slot].values, values.begin() + slot * spec_.hidden,
                             [&](float value) { return value * slots[slot].weight; });
    }
  } else {
    const bool separate = !spec_.shared_fused && !slots.back().values.empty();
    std::vector<Term> routes(slots.begin(), slots.end() - (separate ? 1 : 0));
    std::erase_if(routes, [](const Term& term) { return term.values.empty(); });
    combine(profile_, dtype_, routes, separate ? &slots.back() : nullptr, values);
  }
  const Tensor encoded = encode_all(float_format(out.dtype()), out.shape(), values);
  std::ranges::copy(encoded.bytes(), out.mutable_bytes().begin());
}

void LayerRun::store_stage(Stage stage, const ExpertRoutes& routes, std::span<const float> rows) {
  Tensor& tensor = results_.at(kStageNames.name(stage));
  const int64_t width = tensor.dim(-1);
  const std::span<float> stored = tensor.mutable_values<float>();
  for (int64_t i = 0; i < routes.size(); ++i) {
    const int64_t route = position(tokens_, routes.tokens[i]) * spec_.top_k + routes.slots[i];
    std::ranges::copy(rows.subspan(i * width, width), stored.begin() + route * width);
  }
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
  if ((wants("x_q") || wants("x_q_scale")) && !plan_.routed.weighs_input())
    add_quantized("x_q", routed_quantizer(Half::First), routed_inputs(tokens_));
  if (wants("act_q") || wants("act_q_scale")) {
    add_quantized("act_q", routed_quantizer(Half::Second),
                  results_.at("act").reshaped({std::ssize(tokens_) * spec_.top_k, spec_.intermediate}));
  }
}

}  // namespace

TensorMap run_layer(const Problem& problem, const Profile& profile, const LayerOptions& options) {
  // An open GEMM runs exactly, whatever is declared of its splits.
  for (const auto& [field, gemm] :
       {std::pair(ProfileField::Gemm1, &Profile::gemm1), {ProfileField::Gemm2, &Profile::gemm2}}) {
    if (!profile.is_open(field) || (profile.*gemm).splits == 1) continue;
    Profile unsplit = profile;
    unsplit.*gemm = {.rounds_scales = (profile.*gemm).rounds_scales};
    return run_layer(problem, unsplit, options);
  }
  if (!requantizes_weights(problem, profile)) return LayerRun(problem, profile, options).run();
  const Problem loaded = as_loaded(problem, profile);
  return LayerRun(loaded, profile, options).run();
}

}  // namespace moecheck
