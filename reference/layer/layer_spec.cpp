#include "reference/layer/layer_spec.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "reference/core/error.h"

namespace moecheck {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 24;

int64_t read_size(const Params& params, std::string_view key, std::optional<int64_t> fallback = {}) {
  const int64_t size = params.integer(key, fallback);
  if (size < 1 || size > kLargestSize) refuse("{} must be between 1 and {}, not {}", key, kLargestSize, size);
  return size;
}

Rank read_rank(const Params& params, const std::string& kind) {
  const Rank rank{read_size(params, kind + "_size", 1), params.integer(kind + "_rank", 0)};
  if (rank.index < 0 || rank.index >= rank.size) {
    refuse("{}_rank must be between 0 and {}, not {}", kind, rank.size - 1, rank.index);
  }
  return rank;
}

void check_latent(const LayerSpec& spec, const Latent& latent) {
  if (spec.hidden > latent.model_hidden)
    refuse("latent must be at most hidden, {}, not {}", latent.model_hidden, spec.hidden);
  if (spec.unsummed) refuse("an unsummed output has no sum for latent experts to project up");
  if (spec.shared_fused)
    refuse("a shared expert works in the model's width, so it cannot be fused with latent ones");
  if (const float eps = latent.norm_eps.value_or(1); !std::isnormal(eps) || eps < 0)
    refuse("latent_eps must be above 0, not {}", eps);
  if ((latent.norm_eps || latent.bias) && (spec.tp.size > 1 || (spec.ep.size > 1 && !spec.collective)))
    refuse(
        "a latent norm or bias needs the sum of all ranks, so it goes with ranks=N, and not with tp or ep");
}

void check_zero_experts(const LayerSpec& spec) {
  if (spec.zero_experts < 0 || spec.zero_experts > kLargestSize)
    refuse("zero_experts must be between 0 and {}, not {}", kLargestSize, spec.zero_experts);
  if (spec.shared_fused)
    refuse("a fused shared expert takes the id of the first zero expert; keep it separate");
  if (spec.latent) refuse("zero experts work in the model's width, so they do not go with latent ones");
  if (spec.routed_scale != 1)
    refuse("zero experts take routing.scale, which is part of their weights, and no routed_scale");
  if (spec.unsummed) refuse("an unsummed output has no place for zero experts");
  if (spec.weight_on != WeightOn::Output) refuse("zero experts need the router weight on the output");
}

void check_shared_limit(const LayerSpec& spec, float limit) {
  if (!(limit >= 0 && std::isfinite(limit)))
    refuse("shared_limit must be above 0, or 0 for none, not {}", limit);
  if (spec.shared_fused) refuse("a fused shared expert has the routed experts' limit; keep it separate");
}

void check_quantized_x(const LayerSpec& spec) {
  if (!spec.scheme.activations.scaled())
    refuse("scheme {} does not quantize its activations, so it has no quantized_x", spec.scheme.name);
  if (spec.shared_scheme) refuse("a shared expert needs x itself, so quantized_x goes with shared=none");
  if (spec.zero_experts > 0 || spec.latent || spec.weight_on == WeightOn::Input)
    refuse("zero experts, latent experts and weight_on=input need x itself, and do not go with quantized_x");
  if (spec.dispatch != Dispatch::Plain) refuse("tokens that arrive quantized are past their dispatch");
}

void check_grouped_rows(const LayerSpec& spec) {
  const std::string rows = "rows=" + kRowFormNames.name(spec.packing.rows);
  if (spec.shared_scheme) refuse("{} is for the routed experts alone, so it goes with shared=none", rows);
  if (spec.router || spec.redundant > 0 || spec.dispatch != Dispatch::Plain)
    refuse("{} comes after the router, the choice of a copy and the dispatch, and takes none of them", rows);
  if (!spec.unsummed || spec.weight_on != WeightOn::Output || spec.routed_scale != 1)
    refuse("{} has no router weight and no sum", rows);
}

void check_data_path(const LayerSpec& spec) {
  if (spec.quantized_x) check_quantized_x(spec);
  if (spec.packing.scales != ScaleLayout::Rows && !spec.quantized_x) refuse("scale_layout needs quantized_x");
  check_scale_layout(spec.scheme, spec.packing.scales);
  if (spec.packing.grouped()) check_grouped_rows(spec);
  if (spec.dispatch == Dispatch::Fp8 &&
      (spec.latent || spec.shared_fused || spec.weight_on == WeightOn::Input || spec.scheme.fnuz))
    refuse("dispatch=fp8 goes with neither latent experts, shared=fused, weight_on=input nor fnuz");
  if (spec.redundant < 0 || spec.redundant > kLargestSize)
    refuse("redundant must be between 0 and {}, not {}", kLargestSize, spec.redundant);
}

// Whether the scheme's name and the routed experts do not tell its size of groups.
bool has_own_shared_groups(const LayerSpec& spec) {
  return spec.shared_scheme &&
         *spec.shared_scheme != find_shared_scheme(spec.shared_scheme->name, spec.scheme);
}

bool has_own_shared_limit(const LayerSpec& spec) {
  return spec.shared_scheme && spec.shared_activation() != spec.activation;
}

LayerSpec with_every_option(RowForm rows) {
  return {.scheme = find_scheme("int4_a16"),
          .activation = {.limit = 1},
          .weight_on = WeightOn::Act,
          .shared_scheme = find_scheme("fp8_block", {.group_size = 32}),
          .capacity = 1,
          .collective = Collective{.scales = RankScales::Own},
          .routed_scale = 2,
          .latent = Latent{.norm_eps = 1},
          .zero_experts = 1,
          .shared_limit = 2,
          .packing = {.rows = rows, .scales = ScaleLayout::Columns},
          .quantized_x = true,
          .dispatch = Dispatch::Fp8,
          .redundant = 1};
}

}  // namespace

Activation LayerSpec::shared_activation() const {
  Activation own = activation;
  if (shared_limit) own.limit = *shared_limit > 0 ? shared_limit : std::nullopt;
  return own;
}

Scheme find_shared_scheme(std::string_view name, const Scheme& routed, int64_t group_size) {
  Scheme scheme = find_scheme(name, {.dtype = routed.dtype});
  if (scheme.name == routed.name) {
    scheme = routed;
  } else if (routed.fnuz && scheme.has_fnuz_form()) {
    scheme = find_scheme(name, {.dtype = routed.dtype, .fnuz = true});
  }
  return group_size == 0 ? scheme : with_group_size(scheme, group_size);
}

void check_options(const LayerSpec& spec) {
  check_data_path(spec);
  if (spec.zero_experts != 0) check_zero_experts(spec);
  if (spec.shared_limit) check_shared_limit(spec, *spec.shared_limit);
  if (spec.router) {
    check_router(*spec.router, spec.routable_experts());
    if (spec.router->top_k != spec.top_k) {
      refuse("top_k is {}, but routing.top_k is {}", spec.top_k, spec.router->top_k);
    }
    if (spec.router->n_shared != 0) refuse("a layer takes no routing.n_shared; use shared_fused");
  }
  if (spec.shared_fused && spec.shared_scheme && *spec.shared_scheme != spec.scheme) {
    refuse("a fused shared expert must have the routed experts' scheme, {}, not {}", spec.scheme.name,
           spec.shared_scheme->name);
  }
  if (spec.unsummed && spec.shared_scheme) refuse("an unsummed output has no place for a shared expert");
  if (!(spec.routed_scale >= 0x1p-10F && spec.routed_scale <= 0x1p10F))
    refuse("routed_scale must be from 1/1024 to 1024, not {}", spec.routed_scale);
  if (spec.latent) check_latent(spec, *spec.latent);
  if (spec.unsummed && spec.routed_scale != 1)
    refuse("an unsummed output has no sum for routed_scale to multiply");
}

std::vector<std::string> features_of(const LayerSpec& spec) {
  std::vector<std::string> features = features_of(spec.scheme);
  if (spec.shared_scheme) std::ranges::copy(features_of(*spec.shared_scheme), std::back_inserter(features));
  if (has_own_shared_groups(spec)) features.emplace_back(kGroupSizeFeature);
  if (has_own_shared_limit(spec)) features.emplace_back("shared_limit");
  if (spec.zero_experts > 0) features.emplace_back("zero_experts");
  if (spec.weight_on == WeightOn::Act) features.emplace_back("weight_on_act");
  if (spec.routed_scale != 1) features.emplace_back("routed_scale");
  if (spec.latent) features.emplace_back("latent");
  if (spec.packing.grouped()) features.push_back(kRowFormNames.name(spec.packing.rows) + "_rows");
  if (spec.quantized_x) features.emplace_back("quantized_x");
  if (spec.dispatch != Dispatch::Plain) features.emplace_back("dispatch");
  if (spec.redundant > 0) features.emplace_back("redundant");
  if (spec.rank_scales() != RankScales::None) features.emplace_back("rank_scales");
  return features;
}

std::vector<std::string> all_layer_features() {
  std::vector<std::string> features = features_of(with_every_option(RowForm::Masked));
  std::ranges::copy(features_of(with_every_option(RowForm::Contiguous)), std::back_inserter(features));
  return features;
}

Params to_params(const LayerSpec& spec) {
  Params params{{"experts", spec.experts},
                {"top_k", spec.top_k},
                {"hidden", spec.model_hidden()},
                {"intermediate", spec.intermediate},
                {"weight_on", kWeightOnNames.name(spec.weight_on)},
                {"unsummed", spec.unsummed},
                {"tp_size", spec.tp.size},
                {"tp_rank", spec.tp.index},
                {"ep_size", spec.ep.size},
                {"ep_rank", spec.ep.index}};
  params.merge(to_params(spec.scheme));
  params.merge(to_params(spec.activation));
  if (spec.router) params.merge(to_params(*spec.router), "routing.");
  if (spec.shared_scheme) {
    params.set("shared_scheme", std::string(spec.shared_scheme->name));
    params.set("shared_fused", spec.shared_fused);
  }
  if (has_own_shared_groups(spec)) params.set("shared_group_size", spec.shared_scheme.value().group_size());
  if (has_own_shared_limit(spec)) params.set("shared_limit", double{spec.shared_limit.value()});
  if (spec.zero_experts > 0) params.set("zero_experts", spec.zero_experts);
  if (spec.capacity) params.set("capacity", *spec.capacity);
  if (spec.routed_scale != 1) params.set("routed_scale", double{spec.routed_scale});
  if (const std::optional<Latent>& latent = spec.latent) {
    params.merge({{"latent", spec.hidden}, {"latent_bias", latent->bias}});
    if (latent->norm_eps) params.set("latent_eps", double{*latent->norm_eps});
  }
  if (const std::optional<Collective>& collective = spec.collective) {
    params.merge({{"ranks", collective->ranks}, {"placement", kPlacementNames.name(collective->placement)}});
    if (collective->spread) params.set("spread", kSpreadNames.name(*collective->spread));
    if (collective->scales != RankScales::None)
      params.set("rank_scales", kRankScalesNames.name(collective->scales));
  }
  params.merge(to_params(spec.packing));
  if (spec.quantized_x) params.set("quantized_x", true);
  if (spec.dispatch != Dispatch::Plain) params.set("dispatch", kDispatchNames.name(spec.dispatch));
  if (spec.redundant > 0)
    params.merge(
        {{"redundant", spec.redundant}, {"replica_choice", kReplicaChoiceNames.name(spec.replica_choice)}});
  return params;
}

LayerSpec layer_spec_from_params(const Params& params) {
  LayerSpec spec;
  spec.scheme = scheme_from_params(params);
  if (Params routing = params.under("routing."); !routing.empty()) {
    if (!routing.has("top_k")) routing.set("top_k", read_size(params, "top_k"));
    spec.router = router_from_params(routing);
  }
  spec.experts = read_size(params, "experts");
  spec.top_k = read_size(params, "top_k", spec.router ? std::optional(spec.router->top_k) : std::nullopt);
  spec.hidden = read_size(params, "hidden");
  if (params.has("latent")) {
    spec.latent = {.model_hidden = std::exchange(spec.hidden, read_size(params, "latent")),
                   .bias = params.flag("latent_bias", false)};
    if (params.has("latent_eps")) spec.latent->norm_eps = static_cast<float>(params.real("latent_eps"));
  }
  spec.intermediate = read_size(params, "intermediate");
  spec.activation = activation_from_params(params);
  spec.weight_on = kWeightOnNames.parse(params.text("weight_on", "output"));
  if (params.has("shared_scheme")) {
    spec.shared_scheme =
        find_shared_scheme(params.text("shared_scheme"), spec.scheme, params.integer("shared_group_size", 0));
    if (params.has("shared_limit")) spec.shared_limit = static_cast<float>(params.real("shared_limit"));
    spec.shared_fused = params.flag("shared_fused", false);
  }
  spec.zero_experts = params.integer("zero_experts", 0);
  spec.unsummed = params.flag("unsummed", false);
  spec.routed_scale = static_cast<float>(params.real("routed_scale", 1));
  spec.tp = read_rank(params, "tp");
  spec.ep = read_rank(params, "ep");
  if (params.has("capacity")) spec.capacity = read_size(params, "capacity");
  if (params.has("ranks")) {
    spec.collective = {params.integer("ranks"), kPlacementNames.parse(params.text("placement", "linear")),
                       kSpreadNames.parse(params.text("spread", "even")),
                       kRankScalesNames.parse(params.text("rank_scales", "none"))};
  }
  spec.packing = packing_from_params(params);
  spec.quantized_x = params.flag("quantized_x", false);
  spec.dispatch = kDispatchNames.parse(params.text("dispatch", "plain"));
  spec.redundant = params.integer("redundant", 0);
  spec.replica_choice = kReplicaChoiceNames.parse(params.text("replica_choice", "hash"));
  check_options(spec);
  return spec;
}

std::vector<std::string> layer_parameter_names() {
  std::vector<std::string> names;
  Params params = to_params(with_every_option(RowForm::Masked));
  params.merge(to_params(with_every_option(RowForm::Contiguous)));
  for (const auto& [key, value] : params.entries()) names.push_back(key);
  return names;
}

}  // namespace moecheck
