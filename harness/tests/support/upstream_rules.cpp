#include "harness/tests/support/upstream_rules.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "reference/formats/convert.h"

namespace moecheck {
namespace {

using Outputs = const TensorMap&;

// The share of elements with |a - b| <= atol + rtol·|b|, as torch.isclose(a, b) has it.
double share_close(Outputs a, Outputs b, double atol, double rtol) {
  const std::vector<float> left = to_floats(a.at("out"));
  const std::vector<float> right = to_floats(b.at("out"));
  double close = 0;
  for (size_t i = 0; i < left.size(); ++i)
    close += std::fabs(double{left[i]} - right[i]) <= atol + rtol * std::fabs(right[i]) ? 1 : 0;
  return close / static_cast<double>(left.size());
}

bool all_close(Outputs a, Outputs b, double atol, double rtol) { return share_close(a, b, atol, rtol) == 1; }

bool check_accuracy(Outputs reference, Outputs kernel, double share) {
  return std::ranges::all_of(to_floats(kernel.at("out")), [](float value) { return std::isfinite(value); }) &&
         share_close(reference, kernel, 0.1, 0.85) >= share;
}

// The sum of term(r, o) over all elements.
double sum_over(Outputs reference, Outputs kernel, double (*term)(double r, double o)) {
  const std::vector<float> expected = to_floats(reference.at("out"));
  const std::vector<float> actual = to_floats(kernel.at("out"));
  double sum = 0;
  for (size_t i = 0; i < expected.size(); ++i) sum += term(expected[i], actual[i]);
  return sum;
}

bool mean_error_is_small(Outputs reference, Outputs kernel) {
  return sum_over(reference, kernel, [](double r, double o) { return std::fabs(o - r); }) <
         0.05 * sum_over(reference, kernel, [](double r, double /*o*/) { return std::fabs(r); });
}

// Its 1 - 2Σro / Σ(r² + o²) is Σ(r - o)² / Σ(r² + o²). A NaN fails both halves.
bool is_close_or_similar(Outputs reference, Outputs kernel) {
  return all_close(reference, kernel, 0.01, 0.01) ||
         sum_over(reference, kernel, [](double r, double o) { return (r - o) * (r - o); }) <=
             0.01 * sum_over(reference, kernel, [](double r, double o) { return r * r + o * o; });
}

// The weight of each (token, expert).
std::map<std::pair<int64_t, int32_t>, float> routes_in(Outputs outputs) {
  const Tensor& ids = outputs.at("topk_ids");
  std::map<std::pair<int64_t, int32_t>, float> routes;
  for (int64_t i = 0; i < ids.size(); ++i)
    routes[{i / ids.dim(1), ids.values<int32_t>()[i]}] = outputs.at("topk_weights").values<float>()[i];
  return routes;
}

bool routes_agree(Outputs reference, Outputs kernel) {
  return std::ranges::equal(routes_in(reference), routes_in(kernel), [](const auto& r, const auto& o) {
    return r.first == o.first && std::fabs(o.second - r.second) <= 0.01 + 0.02 * std::fabs(r.second);
  });
}

}  // namespace

// Where a rule and its inputs scale together, the layer is smaller than upstream's.
const std::vector<UpstreamTest>& upstream_tests() {
  constexpr std::string_view kTrtllmInputs = "hidden=512 intermediate=256 tokens=32 x_std=2";
  constexpr std::string_view kCutlassInputs = "hidden=128 intermediate=128 tokens=1 w13_std=0.1 w2_std=0.1";
  static const std::vector<UpstreamTest> tests{
      {Library::FlashInfer, {"op=route"}, "tokens=128", routes_agree},
      {Library::FlashInfer,
       {"bf16"},
       kTrtllmInputs,
       [](Outputs r, Outputs o) { return check_accuracy(r, o, 0.925); }},
      {Library::FlashInfer,
       {"nvfp4", "mxfp4_a8", "fp8_tensor scales=static"},
       kTrtllmInputs,
       [](Outputs r, Outputs o) { return check_accuracy(r, o, 0.92); }},
      {Library::FlashInfer,
       {"fp8_block", "mxfp8"},
       kTrtllmInputs,
       [](Outputs r, Outputs o) { return check_accuracy(r, o, 0.79); }},
      {Library::FlashInfer,
       {"fp16"},
       "hidden=128 intermediate=128 tokens=1 x_std=0.2 w13_std=0.2 w2_std=0.2",
       [](Outputs r, Outputs o) { return all_close(r, o, 0.01, 0.01); }},
      {Library::FlashInfer,
       {"fp8_tensor scales=static"},
       "hidden=128 intermediate=128 tokens=1 w13_std=0.1 w2_std=0.09",
       [](Outputs r, Outputs o) { return all_close(r, o, 0.1, 0.1); }},
      {Library::FlashInfer,
       {"fp8_block"},
       kCutlassInputs,
       [](Outputs r, Outputs o) { return all_close(o, r, 0.1, 0.1); }},
      {Library::FlashInfer,
       {"mxfp8", "mxfp4_a8"},
       kCutlassInputs,
       [](Outputs r, Outputs o) { return all_close(r, o, 0.1, 0.1); }},
      {Library::FlashInfer,
       {"nvfp4"},
       kCutlassInputs,
       [](Outputs r, Outputs o) { return all_close(r, o, 0.2, 0.2); }},

      {Library::Vllm,
       {"bf16", "int4_a16 zero_points=true"},
       "hidden=512 intermediate=1024 tokens=33 x_std=0.1 w13_std=0.1 w2_std=0.1",
       [](Outputs r, Outputs o) { return all_close(o, r, 0.02, 0); }},
      {Library::Vllm,
       {"fp8_block"},
       "hidden=512 intermediate=1024 tokens=83 x_std=0.1 w13_std=0.0667 w2_std=0.0667",
       [](Outputs r, Outputs o) { return all_close(o, r, 0.035, 0.035); }},
      {Library::Vllm,
       {"fp8_channel"},
       "hidden=256 intermediate=128 tokens=33 x_std=0.1 w13_std=1.5 w2_std=1.5",
       mean_error_is_small},

      {Library::Aiter,
       {"bf16", "fp8_tensor", "fp8_channel", "fp8_block", "mxfp4", "mxfp4_a16"},
       "hidden=512 intermediate=256 tokens=32 w13_std=1 w2_std=1",
       is_close_or_similar},
  };
  return tests;
}

}  // namespace moecheck
