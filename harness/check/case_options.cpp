#include "harness/check/case_options.h"

#include <algorithm>

#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// Whether a slot names no expert, or one that its token has named already.
bool has_odd_slots(const LayerSpec& spec, const Tensor& topk_ids) {
  std::vector<int64_t> ids = to_integers(topk_ids);
  for (auto row = ids.begin(); row != ids.end(); row += spec.top_k) {
    const auto end = row + spec.top_k;
    std::sort(row, end);
    if (*row < 0 || *(end - 1) >= spec.routable_experts() || std::adjacent_find(row, end) != end) return true;
  }
  return false;
}

}  // namespace

std::vector<LayerOption> options_of(const Problem& problem) {
  using enum LayerOption;
  const LayerSpec* spec = find_layer(problem);
  if (spec == nullptr) return {};
  Activation unclamped = spec->activation;
  unclamped.limit.reset();
  const Tensor ids = problem.find("topk_ids");
  const bool grouped = spec->packing.grouped();
  std::vector<LayerOption> options;
  for (const auto& [option, is_used] :
       {std::pair(Routing, spec->router.has_value()),
        {ExpertParallel, spec->ep.size > 1 || spec->collective},
        {TensorParallel, spec->tp.size > 1},
        {Bias, problem.experts->types().contains("b2")},
        {Clamp, spec->activation.limit || spec->shared_activation().limit},
        {OtherActivation, unclamped != Activation()},
        {WeightPlace,
         spec->weight_on != WeightOn::Output || spec->routed_scale != 1 || (spec->unsummed && !grouped)},
        {Shared, spec->shared_scheme.has_value()},
        {Latent, spec->latent.has_value()},
        {ZeroExperts, spec->zero_experts > 0},
        {OddSlots, ids && !grouped && has_odd_slots(*spec, ids)},
        {NoTokens, problem.find("x").dim(0) == 0},
        {QuantizedTokens, spec->quantized_x || spec->dispatch != Dispatch::Plain},
        {GroupedRows, grouped},
        {Redundant, spec->redundant > 0}}) {
    if (is_used) options.push_back(option);
  }
  if (options.empty()) options.push_back(Plain);
  return options;
}

}  // namespace moecheck
