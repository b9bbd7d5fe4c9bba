// A generated case as a value. It prints as one line, which gives the same bytes on every machine, for ever.
// docs/cases.md explains the keys.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cases/case.h"
#include "cases/collective.h"
#include "cases/models.h"
#include "reference/layer/partial_blocks.h"
#include "reference/layer/sharding.h"
#include "reference/ops/ops.h"

namespace moecheck {

// Covers every generator and every default. A change to the bytes of any line needs a new version.
inline constexpr int64_t kRecipeVersion = 1;

// What x and the weights hold. Not every op takes every one.
enum class Data : uint8_t {
  Dense,
  Normal,
  Outliers,
  Means,
  Constant,
  LowRank,
  Repeated,
  Zeros,
  Wide,
  Tiny,
  Ties,
  Saturating,
  Cancelling,
  Exhaustive,
  Lattice,
  LatticeMirror,
  LatticeCodes,
  LatticeRange,
  LatticeRounding,
  // The probes stand in the order of the stages that they probe.
  ProbePlain,
  ProbeX,
  ProbeW13Codes,
  ProbeW13Scales,
  ProbeGemm1,
  ProbeActivation,
  ProbeH,
  ProbeW2Codes,
  ProbeW2Scales,
  ProbeGemm2,
  ProbeWeight,
  ProbeSum,
};
inline constexpr EnumNames<Data, 31> kDataNames{"data",
                                                {"dense",
                                                 "normal",
                                                 "outliers",
                                                 "means",
                                                 "constant",
                                                 "low_rank",
                                                 "repeated",
                                                 "zeros",
                                                 "wide",
                                                 "tiny",
                                                 "ties",
                                                 "saturating",
                                                 "cancelling",
                                                 "exhaustive",
                                                 "lattice",
                                                 "lattice_mirror",
                                                 "lattice_codes",
                                                 "lattice_range",
                                                 "lattice_rounding",
                                                 "probe_plain",
                                                 "probe_x",
                                                 "probe_w13_codes",
                                                 "probe_w13_scales",
                                                 "probe_gemm1",
                                                 "probe_activation",
                                                 "probe_h",
                                                 "probe_w2_codes",
                                                 "probe_w2_scales",
                                                 "probe_gemm2",
                                                 "probe_weight",
                                                 "probe_sum"}};
constexpr bool is_lattice(Data data) { return data >= Data::Lattice && data <= Data::LatticeRounding; }
constexpr bool is_probe(Data data) { return data >= Data::ProbePlain; }

enum class RouteFrom : uint8_t { Given, Logits, Router };
inline constexpr EnumNames<RouteFrom, 3> kRouteFromNames{"route", {"given", "logits", "router"}};

// How tokens spread over the experts.
enum class Load : uint8_t { Uniform, Zipf, One, Empty, Last, NoExpert, Repeated, OneRank };
inline constexpr EnumNames<Load, 8> kLoadNames{
    "load", {"uniform", "zipf", "one", "empty", "last", "no_expert", "repeated", "one_rank"}};

enum class LogitData : uint8_t { Separated, Normal, Ties, Negative, Underflow };
inline constexpr EnumNames<LogitData, 5> kLogitDataNames{
    "logits", {"separated", "normal", "ties", "negative", "underflow"}};

// The selection bias.
enum class BiasData : uint8_t { None, Small, Offset, Negative };
inline constexpr EnumNames<BiasData, 4> kBiasDataNames{"bias", {"none", "small", "offset", "negative"}};

enum class SharedExpert : uint8_t { None, Separate, Gated, Fused };
inline constexpr EnumNames<SharedExpert, 4> kSharedExpertNames{"shared",
                                                               {"none", "separate", "gated", "fused"}};

// Each member is the key of the same name, unless its comment says otherwise.
struct CaseLine {
  int64_t version = kRecipeVersion;  // "v"
  Op op = Op::MoeLayer;
  std::string model;  // a preset, which gives the defaults; may be empty
  Scheme scheme;      // "scheme", "dtype", "fnuz", "group_size"

  // These are the sizes of the whole layer. `quantize` takes [tokens, hidden], `activation` gives [tokens,
  // intermediate], and `gemm` goes from the one to the other.
  int64_t experts = 8;
  int64_t hidden = 256;
  int64_t intermediate = 128;
  int64_t tokens = 16;

  Activation activation;  // "activation", "gated", "alpha", "beta", "limit"
  WeightOn weight_on = WeightOn::Output;
  float routed_scale = 1;
  int64_t latent = 0;  // the routed experts' width; 0: as `hidden`, with no projections
  bool latent_norm = false;
  bool latent_bias = false;
  bool expert_bias = false;    // b13 and b2
  bool static_scales = false;  // "scales=static"; NVFP4 always has them
  bool split_scales = false;   // gate and up have a per-tensor scale each
  bool zero_points = false;
  bool negative_scales = false;  // half of the groups have them
  bool unsummed = false;
  std::string layout;  // of the op `layout`

  RouteFrom route = RouteFrom::Given;
  Router router;  // "top_k" and "routing.*"
  Load load = Load::Uniform;
  LogitData logits = LogitData::Separated;
  BiasData bias = BiasData::None;
  bool router_bias = false;
  bool expert_scale = false;
  int64_t zero_experts = 0;
  int64_t vocabulary = 0;  // of hash routing; 0: none
  bool int64_ids = false;  // "ids=int64"
  int64_t nan_rows = 0;    // so many of the last tokens are padding, and hold NaN and infinities

  SharedExpert shared = SharedExpert::None;
  int64_t shared_intermediate = 0;    // 0: as the model says, or else as `intermediate`
  std::string shared_scheme;          // empty: as `scheme`
  int64_t shared_group_size = 0;      // 0: as that scheme has it
  std::optional<float> shared_limit;  // absent: as `limit`; 0: none

  Rank tp;  // "tp" and "tp_rank"
  PartialBlocks partial_blocks = PartialBlocks::None;
  Rank ep;  // "ep" and "ep_rank"
  Placement placement = Placement::Linear;
  int64_t ranks = 0;  // of a collective case; 0: it is not one
  Spread spread = Spread::Even;
  RankScales rank_scales = RankScales::None;
  int64_t capacity = 0;  // 0: none
  int64_t row_padding = 0;
  int64_t sample = 0;  // the reference may compare about so many tokens; 0: all

  RowForm rows = RowForm::Tokens;
  int64_t alignment = kUsualAlignment;
  int64_t expected_rows = 0;  // 0: an expert's mean load
  bool quantized_x = false;
  ScaleLayout scale_layout = ScaleLayout::Rows;
  Dispatch dispatch = Dispatch::Plain;
  int64_t redundant = 0;
  ReplicaChoice replica_choice = ReplicaChoice::Hash;

  Data data = Data::Dense;
  double x_std = 0;        // with data=normal; 0: 1
  double w13_std = 0;      // 0: 1/sqrt(hidden)
  double w2_std = 0;       // 0: 1/sqrt(intermediate)
  int64_t seed = 0;        // of everything
  int64_t token_seed = 0;  // of tokens and routing only

  int64_t top_k() const { return router.top_k; }
  int64_t routable_experts() const { return experts + zero_experts; }
  Packing packing() const;
  bool operator==(const CaseLine&) const = default;
};

// Refuses unknown keys and values, with a suggestion, and whatever check_case_line() refuses.
CaseLine parse_case_line(std::string_view text);
// The canonical line, which parses back to the same value.
std::string to_string(const CaseLine& line);
// Refuses sizes past the limits, and options that do not go together. It allocates nothing large.
void check_case_line(const CaseLine& line);

// `line` with the keys of `words` ("tokens=5", "scheme=nvfp4 tp=2") in place of its own. A new scheme drops
// the options that only the old one took.
CaseLine with_keys(const CaseLine& line, std::string_view words);
// Returns the values that are worth trying on any line, for each key that has some, as words for with_keys().
std::vector<std::vector<std::string>> options_to_try(Op op);

// The line of a layer that need not be a preset, in the model's own scheme.
CaseLine case_line_for(const Model& model);

// What a backend needs this rank's sizes to be multiples of.
struct SizeMultiples {
  int64_t hidden = 1;
  int64_t intermediate = 1;
  int64_t experts = 1;
  int64_t tokens = 1;
};
CaseLine round_up_sizes(const CaseLine& line, const SizeMultiples& multiples);

// One line from several lists of words, with its widths rounded up to whole blocks of its scheme. Where two
// lists give the same key, the later one stands.
CaseLine compose_case_line(std::span<const std::string> parts);

struct CaseCost {
  double products = 0;      // that the reference computes, after sampling
  double weight_bytes = 0;  // of all of this rank's experts
  double token_bytes = 0;   // of inputs and outputs
};
CaseCost estimate_cost(const CaseLine& line);

// Why `line`, whose `data` is a lattice, has no data on which all legal kernels agree; nothing if it has.
std::optional<std::string> lattice_obstacle(const CaseLine& line);

// Experts are made only when the case's store is asked for them.
Case generate(const CaseLine& line);

// Dense x [tokens, hidden] in the scheme's dtype, for weights that come from elsewhere. Its RMS is about 1.
Tensor generate_tokens(const Scheme& scheme, int64_t tokens, int64_t hidden, int64_t seed,
                       std::optional<float> static_scale = {});

}  // namespace moecheck
