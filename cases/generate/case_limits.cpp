// Which lines can be generated, and what they cost.
#include <algorithm>
#include <numeric>

#include "cases/generate/data_path.h"
#include "cases/generate/probes.h"
#include "cases/generate/recipe.h"
#include "reference/core/error.h"
#include "reference/layouts/weight_layout.h"

namespace moecheck {
namespace {

constexpr int64_t kMostExperts = int64_t{1} << 16;
constexpr int64_t kMostSlots = 256;
constexpr int64_t kWidest = int64_t{1} << 20;
constexpr int64_t kMostTokens = int64_t{1} << 24;
constexpr int64_t kLargestTensor = int64_t{1} << 32;  // elements of an input, or of one expert's matrix
constexpr float kLatentEps = 1e-6F;
constexpr double kGiB = 0x1p30;
constexpr double kMostWeightBytes = 256 * kGiB;

void check_range(std::string_view key, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) refuse("{} must be from {} to {}, not {}", key, least, most, value);
}

void check_elements(std::string_view product, int64_t rows, int64_t cols) {
  if (rows * cols > kLargestTensor) {
    refuse("{} is {} elements, and a generated tensor holds at most 2^32; lower one of them", product,
           rows * cols);
  }
}

bool has_experts(const CaseLine& line) { return line.op == Op::MoeLayer || line.op == Op::Layout; }
bool is_routed(const CaseLine& line) {
  return line.op == Op::MoeLayer || line.op == Op::Route || line.op == Op::Align || line.op == Op::Combine;
}
bool quantizes_alone(const CaseLine& line) {
  return line.op == Op::Quantize || line.op == Op::ActivationQuantize;
}

// What the length of a row must be a multiple of. Only fp32 block scales may cover a partial block.
int64_t row_multiple(const Quantization& quantization) {
  return quantization.blocked() && quantization.scale != &kF32 ? quantization.block_cols : 1;
}

int64_t row_multiple(const Scheme& scheme) {
  return std::lcm(row_multiple(scheme.weights), row_multiple(scheme.activations));
}

int64_t channel_multiple(const CaseLine& line, const Scheme& scheme) {
  const Quantization& weights = scheme.weights;
  if (weights.block_rows > 1 && line.partial_blocks != PartialBlocks::None)
    return std::lcm(weights.block_cols, line.tp.size);
  const bool whole_blocks = weights.blocked() && (line.activation.gated || line.tp.size > 1);
  return line.tp.size * std::lcm(whole_blocks ? weights.block_cols : 1, row_multiple(scheme));
}

void check_multiple(const CaseLine& line, std::string_view key, int64_t size, int64_t multiple) {
  if (size % multiple == 0) return;
  refuse("{} must be a multiple of {} for scheme {}{}; {} is not, but {} is", key, multiple, line.scheme.name,
         line.tp.size > 1 ? fmt::format(" at tp={}", line.tp.size) : "", size, round_up(size, multiple));
}

void check_blocks(const CaseLine& line) {
  const Scheme& scheme = line.scheme;
  if (!has_scheme(line.op)) return;
  check_range("group_size", scheme.group_size(), 0, kWidest);
  if (line.op == Op::ActivationQuantize)
    return check_multiple(line, "intermediate", line.intermediate, row_multiple(scheme.activations));
  check_multiple(line, "hidden", line.hidden,
                 line.op == Op::Quantize ? row_multiple(scheme.activations) : row_multiple(scheme));
  if (!has_experts(line)) return;
  check_multiple(line, "latent", line.latent, row_multiple(scheme));
  check_multiple(line, "intermediate", line.intermediate, channel_multiple(line, scheme));
  if (const std::optional<Scheme> shared = shared_scheme_of(line)) {
    check_multiple(line, "hidden", line.hidden, row_multiple(*shared));
    check_multiple(line, "shared_intermediate", shared_width(line), channel_multiple(line, *shared));
  }
  if (line.partial_blocks == PartialBlocks::Refine) check_refinement(expert_widths(line), line.tp.size);
}

void check_scheme_options(const CaseLine& line) {
  const Scheme& scheme = line.scheme;
  if ((line.static_scales && !scheme.activations.takes_static_scale()) ||
      (line.split_scales && !scheme.weights.takes_static_scale())) {
    refuse("scheme {} has no per-tensor scales for {}; fp8_tensor and nvfp4 do", scheme.name,
           line.split_scales && !scheme.weights.takes_static_scale() ? "split_scales" : "scales=static");
  }
  if (!line.static_scales && needs_static_scales(scheme))
    refuse("scheme {} always has scales=static", scheme.name);
  if (line.latent == 0 && (line.latent_norm || line.latent_bias))
    refuse("latent_norm and latent_bias need latent=WIDTH");
  if (line.split_scales && !line.activation.gated) refuse("split_scales needs a gated activation");
  if (line.zero_points && !scheme.weights.zero_point)
    refuse("scheme {} has no zero points; int4_a16 does", scheme.name);
  if (line.negative_scales && !scheme.weights.zero_point)
    refuse("scheme {} has no negative scales; int4_a16 does", scheme.name);
  if (quantizes_alone(line) && !scheme.activations.scaled()) {
    refuse("scheme {} does not quantize its activations; op={} needs one that does, such as fp8_block",
           scheme.name, kOpNames.name(line.op));
  }
  if (quantizes_alone(line) && line.tokens == 0 && scheme.activations.per_tensor()) {
    refuse("a per-tensor scale of no tokens has no one right value; op={} needs tokens=1 or more",
           kOpNames.name(line.op));
  }
  if (line.shared == SharedExpert::None && (line.shared_intermediate != 0 || !line.shared_scheme.empty())) {
    refuse("shared_intermediate and shared_scheme need shared=separate or shared=gated");
  }
  if (line.shared == SharedExpert::None && (line.shared_group_size != 0 || line.shared_limit))
    refuse("shared_group_size and shared_limit need shared=separate or shared=gated");
  if (line.shared == SharedExpert::Fused && line.shared_intermediate != 0) {
    refuse("a fused shared expert is as wide as the routed ones; leave out shared_intermediate");
  }
  if (line.nan_rows > 0 && line.op == Op::MoeLayer && scheme.activations.per_tensor() &&
      !line.static_scales) {
    refuse("nan_rows would reach every token through a dynamic per-tensor scale; add scales=static");
  }
}

void check_routing(const CaseLine& line) {
  if (!is_routed(line)) return;
  const bool given = line.route == RouteFrom::Given;
  if (given && line.op == Op::Route) refuse("op=route needs route=logits or route=router");
  if (!given) check_router(line.router, line.routable_experts());
  if (!given && line.router.score == Score::SparseMixer &&
      (line.bias != BiasData::None || line.vocabulary > 0))
    refuse("routing.score=sparsemixer takes neither a bias nor hash routing");
  // Given routes ignore the groups, but a backend's multiple of experts does not.
  check_range("routing.n_group", line.router.n_group, 1, kMostExperts);
  if (!given && (line.load == Load::NoExpert || line.load == Load::Repeated)) {
    refuse("no router makes load={}; it needs route=given", kLoadNames.name(line.load));
  }
  if (!given && line.int64_ids && line.op != Op::Route) refuse("ids=int64 needs route=given, or op=route");
  if (line.load != Load::Uniform && (line.route == RouteFrom::Router || (!given && line.vocabulary > 0))) {
    refuse("load={} needs route=given or route=logits, without hash routing", kLoadNames.name(line.load));
  }
  if (line.logits != LogitData::Separated && line.route != RouteFrom::Logits) {
    refuse("logits={} needs route=logits", kLogitDataNames.name(line.logits));
  }
  const Format* logits = line.router.logits_dtype;
  if (line.route == RouteFrom::Logits && logits != &kF32 && logits != line.scheme.dtype) {
    refuse("logits are f32 or in the layer's dtype, {}; routing.logits_dtype is {}", line.scheme.dtype->name,
           logits->name);
  }
}

LayerSpec layer_spec_of(const CaseLine& line) {
  LayerSpec spec{line.scheme,   line.experts,      std::min(line.top_k(), line.experts),
                 line.hidden,   line.intermediate, line.activation,
                 line.weight_on};
  if (line.route != RouteFrom::Given) spec.router = line.router;
  if (line.capacity > 0) spec.capacity = line.capacity;
  spec.packing = line.packing();
  spec.unsummed = line.unsummed || spec.packing.grouped();
  spec.quantized_x = line.quantized_x;
  spec.dispatch = line.dispatch;
  spec.redundant = line.redundant;
  spec.replica_choice = line.replica_choice;
  spec.tp = line.tp;
  spec.ep = line.ep;
  spec.routed_scale = line.routed_scale;
  spec.zero_experts = line.zero_experts;
  spec.shared_limit = line.shared_limit;
  if (line.latent > 0) {
    spec.hidden = line.latent;
    spec.latent = {line.hidden, line.latent_norm ? std::optional(kLatentEps) : std::nullopt,
                   line.latent_bias};
  }
  spec.shared_scheme = shared_scheme_of(line);
  spec.shared_fused = spec.shared_scheme && line.shared == SharedExpert::Fused;
  return spec;
}

void check_ranks(const CaseLine& line, const LayerSpec& spec) {
  if (line.ranks == 0) {
    if (line.spread != Spread::Even)
      refuse("spread={} needs ranks=N, or --ranks", kSpreadNames.name(line.spread));
    if (line.load == Load::OneRank) refuse("load=one_rank needs ranks=N, or --ranks");
    if (line.rank_scales != RankScales::None) refuse("rank_scales needs ranks=N, or --ranks");
    return;
  }
  check_collective(spec, line.static_scales, collective_of(line));
  if (line.load != Load::OneRank) return;
  if (line.redundant > 0)
    refuse("copies of experts lie on any rank, so load=one_rank does not go with redundant");
  if (line.top_k() > line.experts / line.ranks)
    refuse("load=one_rank needs top_k={} experts on the last rank, which has {}", line.top_k(),
           line.experts / line.ranks);
  if (line.route != RouteFrom::Given && line.router.n_group > 1)
    refuse("load=one_rank needs route=given, or a router without groups");
}

std::vector<Data> data_for(Op op) {
  using enum Data;
  switch (op) {
    case Op::MoeLayer:
      return {Dense,          Normal,          Outliers,        Means,         Constant,
              LowRank,        Repeated,        Zeros,           Wide,          Tiny,
              Ties,           Saturating,      Lattice,         LatticeMirror, LatticeCodes,
              LatticeRange,   LatticeRounding, ProbePlain,      ProbeX,        ProbeW13Codes,
              ProbeW13Scales, ProbeGemm1,      ProbeActivation, ProbeH,        ProbeW2Codes,
              ProbeW2Scales,  ProbeGemm2,      ProbeWeight,     ProbeSum};
    case Op::Route:
      return {Dense, Normal, Outliers, Means, LowRank};
    case Op::Quantize:
      return {Dense, Normal, Outliers, Means, Constant, Zeros, Wide, Tiny, Ties, Saturating};
    case Op::Gemm:
      return {Dense, Normal, Means, Constant, LowRank, Zeros, Tiny, Cancelling, Lattice};
    case Op::Activation:
      return {Dense, Exhaustive};
    case Op::Combine:
      return {Dense, Lattice};
    default:
      return {Dense};
  }
}

void check_data(const CaseLine& line) {
  const std::vector<Data> kinds = data_for(line.op);
  if (std::ranges::find(kinds, line.data) == kinds.end()) {
    std::vector<std::string> names(kinds.size());
    std::ranges::transform(kinds, names.begin(), [](Data data) { return kDataNames.name(data); });
    refuse("op {} has no data={}; it takes {}", kOpNames.name(line.op), kDataNames.name(line.data),
           join(names, ", "));
  }
  for (const double deviation : {line.x_std, line.w13_std, line.w2_std}) {
    if (deviation == 0) continue;
    if (line.data != Data::Normal) refuse("x_std, w13_std and w2_std need data=normal");
    if (!(deviation >= 1e-6 && deviation <= 1e3))
      refuse("a standard deviation must be from 1e-6 to 1000, not {}", deviation);
  }
  if (line.data == Data::Exhaustive && line.tokens * line.intermediate < kSixteenBitCodes) {
    refuse("data=exhaustive needs tokens x intermediate of at least {}; use tokens={}", kSixteenBitCodes,
           ceil_div(kSixteenBitCodes, line.intermediate));
  }
  if (!is_lattice(line.data) && !is_probe(line.data)) return;
  if (const auto obstacle = is_probe(line.data) ? probe_obstacle(line) : lattice_obstacle(line)) {
    refuse("there is no data={} for this case: {}; use data=dense", kDataNames.name(line.data), *obstacle);
  }
}

double bytes_per_element(const Quantization& quantization) {
  const double scale =
      quantization.blocked()
          ? quantization.scale->bits / static_cast<double>(quantization.block_rows * quantization.block_cols)
          : 0;
  return (quantization.element->bits + scale) / 8;
}

}  // namespace

void check_token_sizes(int64_t tokens, int64_t hidden) {
  check_range("tokens", tokens, 0, kMostTokens);
  check_range("hidden", hidden, 1, kWidest);
  check_elements("tokens x hidden", tokens, hidden);
}

void check_sizes(const CaseLine& line) {
  const bool has_x = line.op != Op::Align && (line.op != Op::Route || line.route == RouteFrom::Router);
  check_token_sizes(line.tokens, has_x ? line.hidden : 1);
  check_range("hidden", line.hidden, 1, kWidest);
  check_range("experts", line.experts, 1, kMostExperts);
  check_range("zero_experts", line.zero_experts, 0, kMostExperts);
  check_range("shared_group_size", line.shared_group_size, 0, kWidest);
  check_range("intermediate", line.intermediate, 1, kWidest);
  check_range("latent", line.latent, 0, line.hidden);
  check_range("shared_intermediate", line.shared_intermediate, 0, kWidest);
  if (is_routed(line)) check_range("top_k", line.top_k(), 1, std::min(kMostSlots, line.experts));
  check_range("routing.n_shared", line.router.n_shared, 0, kMostSlots);
  check_range("tp", line.tp.size, 1, line.intermediate);
  check_range("tp_rank", line.tp.index, 0, line.tp.size - 1);
  check_range("redundant", line.redundant, 0, kMostExperts);
  check_range("alignment", line.alignment, 1, kWidest);
  check_range("expected_rows", line.expected_rows, 0, kMostTokens);
  check_range("ep", line.ep.size, 1, line.experts + line.redundant);
  check_range("ep_rank", line.ep.index, 0, line.ep.size - 1);
  check_range("vocabulary", line.vocabulary, 0, kWidest);
  check_range("nan_rows", line.nan_rows, 0, line.tokens);
  check_range("capacity", line.capacity, 0, kMostTokens);
  check_range("row_padding", line.row_padding, 0, kWidest);
  check_range("sample", line.sample, 0, kMostTokens);
  check_elements("tokens x (hidden + row_padding)", line.tokens,
                 line.row_padding > 0 ? line.hidden + line.row_padding : 0);
  check_elements("hidden x intermediate", line.hidden, std::max(line.intermediate, line.shared_intermediate));
  check_elements("hidden x latent", line.hidden, line.latent);
  if (line.route != RouteFrom::Given)
    check_elements("tokens x experts", line.tokens, line.routable_experts());
  if (line.route == RouteFrom::Router)
    check_elements("experts x hidden", line.routable_experts(), line.hidden);
  if (line.unsummed || line.op == Op::Combine)
    check_elements("tokens x top_k x hidden", line.tokens * line.top_k(), line.hidden);
  if (line.op == Op::Align) check_elements("twice the room for sorted routes", grouped_rows(line), 2);
  check_elements("the experts' rows x their width", grouped_rows(line),
                 line.op == Op::ActivationQuantize ? line.intermediate
                 : line.op == Op::Align            ? 1
                                                   : line.hidden);
  if (line.op == Op::Gemm || line.op == Op::Activation || line.op == Op::ActivationQuantize) {
    check_elements("tokens x intermediate", line.tokens, line.intermediate);
  }
  if (const double bytes = estimate_cost(line).weight_bytes; bytes > kMostWeightBytes) {
    refuse(
        "this rank's weights would take {:.0f} GiB, and the limit is {:.0f}; shard the layer with tp= or ep=",
        bytes / kGiB, kMostWeightBytes / kGiB);
  }
}

int64_t shared_width(const CaseLine& line) {
  if (line.shared == SharedExpert::None) return 0;
  if (line.shared_intermediate > 0) return line.shared_intermediate;
  if (line.shared == SharedExpert::Fused || line.model.empty()) return line.intermediate;
  // In the model's proportion to the routed experts, so that it shrinks with them.
  const Model& model = find_model(line.model);
  if (model.shared_intermediate == 0) return line.intermediate;
  return ceil_div(line.intermediate * model.shared_intermediate, model.intermediate);
}

std::optional<Scheme> shared_scheme_of(const CaseLine& line) {
  if (line.shared == SharedExpert::None || line.op != Op::MoeLayer) return std::nullopt;
  return find_shared_scheme(line.shared_scheme.empty() ? line.scheme.name : line.shared_scheme, line.scheme,
                            line.shared_group_size);
}

std::vector<ExpertWidths> expert_widths(const CaseLine& line) {
  std::vector<ExpertWidths> widths{
      {line.scheme.weights, line.latent > 0 ? line.latent : line.hidden, line.intermediate}};
  if (const std::optional<Scheme> shared = shared_scheme_of(line))
    widths.push_back({shared->weights, line.hidden, shared_width(line)});
  return widths;
}

void check_case_line(const CaseLine& line) { checked_layer_spec(line); }

LayerSpec checked_layer_spec(const CaseLine& line) {
  if (line.version != kRecipeVersion) {
    refuse("this moecheck knows recipe v={} only, and the line asks for v={}; use a release that has it",
           kRecipeVersion, line.version);
  }
  check_sizes(line);
  activation_from_params(to_params(line.activation));
  check_scheme_options(line);
  check_routing(line);
  check_data_path(line);
  LayerSpec spec = layer_spec_of(line);
  if (has_experts(line)) check_options(spec);
  check_ranks(line, spec);
  spec.tp = spec.ep = {};
  check_blocks(line);
  check_data(line);
  if (line.op == Op::Layout) {  // only the experts' types are read, so they need no recipe
    arrange_weights({.op = spec, .experts = generated_experts(line, nullptr, {}, {})}, line.layout);
  }
  return spec;
}

CaseLine round_up_sizes(const CaseLine& line, const SizeMultiples& multiples) {
  for (const int64_t multiple :
       {multiples.hidden, multiples.intermediate, multiples.experts, multiples.tokens}) {
    check_range("a backend's size multiple", multiple, 1, kWidest);
  }
  CaseLine result = line;
  const auto round_channels = [&](int64_t size, const Scheme& scheme) {
    return round_up(size, std::lcm(multiples.intermediate * line.tp.size, channel_multiple(line, scheme)));
  };
  int64_t hidden = std::lcm(multiples.hidden, row_multiple(line.scheme));
  if (line.op == Op::ActivationQuantize) {
    result.intermediate =
        round_up(line.intermediate, std::lcm(multiples.intermediate, row_multiple(line.scheme.activations)));
  } else if (has_experts(line) || line.op == Op::Gemm || line.op == Op::Activation) {
    result.intermediate = has_experts(line) ? round_channels(line.intermediate, line.scheme)
                                            : round_up(line.intermediate, multiples.intermediate);
  }
  if (line.op == Op::MoeLayer && line.shared != SharedExpert::None) {
    const Scheme shared = shared_scheme_of(line).value();
    const int64_t width = round_channels(shared_width(result), shared);
    if (width != shared_width(result)) result.shared_intermediate = width;
    hidden = std::lcm(hidden, row_multiple(shared));
  }
  result.latent = round_up(line.latent, hidden);
  if (line.op != Op::Activation && line.op != Op::ActivationQuantize && line.op != Op::Align)
    result.hidden = round_up(line.hidden, hidden);
  if (multiples.experts > 1 && (is_routed(line) || has_experts(line))) {
    result.experts = round_up(line.experts, std::lcm(multiples.experts * line.ep.size, line.router.n_group));
  }
  if (line.op != Op::Layout) result.tokens = round_up(line.tokens, multiples.tokens);
  check_case_line(result);
  return result;
}

CaseCost estimate_cost(const CaseLine& line) {
  const auto real = [](int64_t size) { return static_cast<double>(size); };
  const double tokens = real(line.tokens);
  const double hidden = real(line.hidden);
  const double width = real(line.intermediate) / real(line.tp.size);
  const double matrices = line.activation.gated ? 3 : 2;
  const double weight = bytes_per_element(line.scheme.weights);
  const double router = line.route == RouteFrom::Router ? real(line.routable_experts()) * hidden : 0;
  const double logits = line.route == RouteFrom::Logits ? 4 * real(line.routable_experts()) : 0;
  const double slots = real(line.top_k());
  const double padded = real(grouped_rows(line));
  switch (line.op) {
    case Op::Align:
      return {0, 0, 4 * (tokens * slots + padded)};
    case Op::Combine:
      return {0, 0, 2 * hidden * (tokens * (slots + 1) + padded)};
    case Op::Route:
      return {tokens * router, 2 * router, tokens * (router > 0 ? 2 * hidden : logits)};
    case Op::Quantize:
      return {0, 0, tokens * hidden * (2 + bytes_per_element(line.scheme.activations))};
    case Op::Gemm:
      return {tokens * hidden * width, hidden * width * weight,
              tokens * (hidden * bytes_per_element(line.scheme.activations) + 4 * width)};
    case Op::Activation:
    case Op::ActivationQuantize:
      return {0, 0, 2 * (tokens + padded) * width * matrices};
    default:
      break;
  }
  const double expert = matrices * (line.latent > 0 ? real(line.latent) : hidden) * width;
  const double projections = 2 * hidden * real(line.latent);
  const double held = real(ceil_div(line.experts + line.redundant, line.ep.size));
  if (line.op == Op::Layout) return {0, held * expert * weight, held * expert * weight};
  const double shared = matrices * hidden * real(shared_width(line)) / real(line.tp.size);
  const double rows = line.sample > 0 ? std::min(tokens, real(line.sample)) : tokens;
  const bool unsummed = line.unsummed || line.rows != RowForm::Tokens;
  return {rows * (slots * expert / real(line.ep.size) + shared + projections) + tokens * router,
          (held * expert + shared) * weight + 2 * (router + projections),
          tokens * (2 * hidden * (1 + (unsummed ? slots : 1)) + logits + 8 * slots) + 4 * hidden * padded};
}

}  // namespace moecheck
