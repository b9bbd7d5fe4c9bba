// The model kernel's layer. As in vLLM, tokens go in chunks, and each route's result waits in the workspace.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/faulty/steps.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck::faulty {
namespace {

using Tokens = std::span<const int64_t>;

void scale_rows(std::span<float> rows, std::span<const float> factors) {
  const size_t width = rows.size() / factors.size();
  for (size_t row = 0; row < factors.size(); ++row) {
    const float factor = factors[row];
    for (float& value : rows.subspan(row * width, width)) value *= factor;
  }
}

class LayerKernel {
 public:
  explicit LayerKernel(const Steps& steps)
      : steps_(steps),
        call_(steps.call),
        spec_(call_.layer),
        dtype_(*call_.scheme.dtype),
        x_(call_.problem.find("x")),
        routing_(steps.route()),
        routed_(expert_arithmetic(call_.profile, spec_, call_.problem, spec_.scheme)),
        shared_(expert_arithmetic(call_.profile, spec_, call_.problem,
                                  spec_.shared_scheme.value_or(spec_.scheme))) {}

  Tensor run() {
    std::vector<int64_t> tokens(call_.tokens);
    std::iota(tokens.begin(), tokens.end(), 0);
    tokens = call_.surroundings.tokens.value_or(tokens);
    measure_x();
    if (routed_.act.needs_tensor_amax() || shared_.act.needs_tensor_amax())
      for_chunks(tokens, [&](Tokens chunk, int64_t /*first_row*/) { measure_act(chunk); });
    const int64_t rows = std::ssize(tokens);
    Tensor out = Tensor::uninitialized(
        dtype_.storage, spec_.unsummed ? Shape{rows, spec_.top_k, spec_.hidden} : Shape{rows, spec_.hidden});
    for_chunks(tokens, [&](Tokens chunk, int64_t first_row) {
      run_chunk(chunk, out.slice(first_row, first_row + std::ssize(chunk)));
    });
    return out;
  }

 private:
  void for_chunks(Tokens tokens, const std::function<void(Tokens, int64_t)>& body) const {
    const int64_t size = call_.chunk_tokens();
    for (int64_t first = 0; first < std::ssize(tokens); first += size)
      body(tokens.subspan(first, std::min(size, std::ssize(tokens) - first)), first);
  }

  ExpertArithmetic& quantizers(const ExpertRoutes& routes) {
    return routes.shared() && !spec_.shared_fused ? shared_ : routed_;
  }
  WeightOn weight_on(const ExpertRoutes& routes) const {
    return routes.shared() ? WeightOn::Output : spec_.weight_on;
  }
  std::span<const float> weights_of(int64_t token) const {
    return routing_.weights.values<float>().subspan(token * spec_.top_k, spec_.top_k);
  }

  std::vector<ExpertRoutes> plan(Tokens chunk) const {
    std::vector<ExpertRoutes> routes = plan_routes(spec_, call_.problem, routing_, chunk);
    if (steps_.fault.dispatch != nullptr) steps_.fault.dispatch(call_, chunk, routes);
    return routes;
  }

  Expert load(const ExpertRoutes& routes) const {
    Expert expert = load_expert(spec_, call_.problem, routes.local);
    if (steps_.fault.load != nullptr) steps_.fault.load(call_, routes, expert);
    return expert;
  }

  // With the weight on the input, a dynamic per-tensor scale covers the routes of every rank.
  void measure_x() {
    if (!routed_.x.needs_tensor_amax() && !shared_.x.needs_tensor_amax()) return;
    const bool weighted = spec_.weight_on == WeightOn::Input;
    for (int64_t token = 0; token < call_.tokens; ++token) {
      const float amax = largest_magnitude(to_floats(x_[token]));
      float factor = !weighted || spec_.shared_fused ? 1 : 0;
      for (int64_t slot = 0; weighted && slot < spec_.top_k; ++slot) {
        const int32_t id = routing_.ids.values<int32_t>()[token * spec_.top_k + slot];
        if (id >= 0 && id < spec_.experts) factor = std::fmax(factor, std::fabs(weights_of(token)[slot]));
      }
      shared_.x.tensor_amax = std::max(shared_.x.tensor_amax, amax);
      routed_.x.tensor_amax = std::fmax(routed_.x.tensor_amax, round_to(dtype_, amax * factor));
    }
  }

  void measure_act(Tokens chunk) {
    for (const ExpertRoutes& routes : plan(chunk)) {
      float& amax = quantizers(routes).act.tensor_amax;
      amax = std::max(amax, largest_magnitude(to_floats(first_half(routes, load(routes)))));
    }
  }

  Tensor first_half(const ExpertRoutes& routes, const Expert& expert) {
    Tensor x = x_.gather(routes.tokens);
    if (weight_on(routes) == WeightOn::Input) {
      std::vector<float> values = to_floats(x);
      scale_rows(values, routes.weights);
      x = encode_all(dtype_, x.shape(), values);
    }
    std::vector<float> z = steps_.multiply(
        Half::First, steps_.quantize({Half::First, x, quantizers(routes).x}), expert.w13, expert.b13);
    if (weight_on(routes) == WeightOn::Gemm1) scale_rows(z, routes.weights);
    round_all(dtype_, z);
    return steps_.activate(routes.shared() ? call_.shared_activation : call_.activation, dtype_, z,
                           routes.size());
  }

  // Leaves each route's result in its slot of the workspace, and its term in `terms`.
  void run_expert(const ExpertRoutes& routes, Tokens chunk, std::span<Term> terms) {
    const Expert expert = load(routes);
    const Tensor h = first_half(routes, expert);
    const std::vector<float> y = steps_.multiply(
        Half::Second, steps_.quantize({Half::Second, h, quantizers(routes).act}), expert.w2, expert.b2);
    for (int64_t i = 0; i < routes.size(); ++i) {
      const int64_t row = std::ranges::lower_bound(chunk, routes.tokens[i]) - chunk.begin();
      const int64_t slot = row * (spec_.top_k + 1) + routes.slots[i];
      const std::span<float> stored = call_.surroundings.workspace.subspan(slot * spec_.hidden, spec_.hidden);
      const float weight = weight_on(routes) == WeightOn::Output ? routes.weights[i] : 1;
      const float* const from = y.data() + i * spec_.hidden;
#pragma omp simd
      for (size_t n = 0; n < stored.size(); ++n) stored[n] = from[n] * weight;
      round_all(dtype_, stored);
      terms[slot] = {stored, 1, routes.id};
    }
  }

  void run_chunk(Tokens chunk, const Tensor& out) {
    const int64_t slots = spec_.top_k + 1;
    std::vector<Term> terms(chunk.size() * slots);
    const std::vector<ExpertRoutes> experts = plan(chunk);
    parallel_for(std::ssize(experts), [&](int64_t i) { run_expert(experts[i], chunk, terms); });
    parallel_for(std::ssize(chunk), [&](int64_t row) {
      const int64_t width = slots * spec_.hidden;
      sum_token({chunk[row], std::span(terms).subspan(row * slots, slots), weights_of(chunk[row]),
                 call_.surroundings.workspace.subspan(row * width, width)},
                out[row]);
    });
  }

  void sum_token(const TokenSum& sum, Tensor out) const {
    if (steps_.fault.sum != nullptr) steps_.fault.sum(call_, sum);
    std::vector<float> values(out.size());
    const int64_t results = spec_.unsummed ? spec_.top_k : 1;
    for (int64_t result = 0; result < results; ++result) {
      std::vector<Term> present;
      std::ranges::copy_if(spec_.unsummed ? sum.slots.subspan(result, 1) : sum.slots,
                           std::back_inserter(present),
                           [](const Term& term) { return !term.values.empty(); });
      combine(call_.profile, dtype_, present, nullptr,
              std::span(values).subspan(result * spec_.hidden, spec_.hidden));
    }
    const Tensor encoded = encode_all(dtype_, out.shape(), values);
    std::ranges::copy(encoded.bytes(), out.mutable_bytes().begin());
  }

  const Steps& steps_;
  const Call& call_;
  const LayerSpec& spec_;
  const Format& dtype_;
  const Tensor x_;
  const Routing routing_;
  ExpertArithmetic routed_;
  ExpertArithmetic shared_;
};

}  // namespace

Tensor run_layer_steps(const Steps& steps) { return LayerKernel(steps).run(); }

}  // namespace moecheck::faulty
