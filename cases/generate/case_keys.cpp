// Case lines to and from text.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <map>

#include "cases/generate/recipe.h"
#include "reference/core/error.h"
#include "reference/layouts/weight_layout.h"
#include "reference/routing/named_routers.h"

namespace moecheck {
namespace {

constexpr size_t kLongestLine = 4096;

constexpr unsigned bit(Op op) { return 1U << static_cast<unsigned>(op); }
constexpr unsigned kLayer = bit(Op::MoeLayer);
constexpr unsigned kRouted = kLayer | bit(Op::Route);
constexpr unsigned kExperts = kLayer | bit(Op::Layout);
constexpr unsigned kActivationAlone = bit(Op::Activation) | bit(Op::ActivationQuantize);
constexpr unsigned kActivated = kLayer | kActivationAlone;
constexpr unsigned kSlots = kRouted | bit(Op::Align) | bit(Op::Combine);
constexpr unsigned kGrouped = kLayer | bit(Op::ActivationQuantize) | bit(Op::Combine);
constexpr unsigned kOnOneRank = kLayer | bit(Op::Align) | bit(Op::Combine);
constexpr unsigned kAllOps = ~0U;

constexpr EnumNames<bool, 2> kFlagNames{"value", {"false", "true"}};
constexpr EnumNames<bool, 2> kScaleNames{"scales", {"dynamic", "static"}};
constexpr EnumNames<bool, 2> kIdNames{"ids", {"int32", "int64"}};

// The first thing that a key's value changes.
enum class Reach : uint8_t { Experts, Routing, Tokens };
// When a key is printed even at its default.
enum class Shown : uint8_t { IfChanged, WithoutModel, Always };

struct Key {
  std::string name;
  unsigned ops;
  Reach reach;
  std::function<std::string(const CaseLine&)> get;
  std::function<void(CaseLine&, const std::string&)> set;
  // What random cases give it, between bars, each with any keys that must come along. kFromOthers if that
  // depends on
  // the rest of the line, and is left to whoever draws it.
  std::string tries;
  Shown shown = Shown::IfChanged;
};

constexpr const char* kFromOthers = "";

template <typename Number>
std::optional<Number> to_number(std::string_view text) {
  Number value{};
  const char* first = std::to_address(text.begin());
  const auto [end, error] = std::from_chars(first, first + text.size(), value);
  if (error != std::errc() || end != first + text.size() || !std::isfinite(static_cast<double>(value)))
    return {};
  return value + Number{};  // no -0
}

template <typename Number>
Number read_number(std::string_view key, std::string_view text) {
  if (const std::optional<Number> value = to_number<Number>(text)) return *value;
  refuse("{} must be a {} number, not '{:.80}'", key, std::is_integral_v<Number> ? "whole" : "finite", text);
}

template <typename Number>
Key number_key(const char* name, unsigned ops, Reach reach, Number CaseLine::* member, const char* tries,
               Shown shown = {}) {
  return {name,
          ops,
          reach,
          [=](const CaseLine& line) { return fmt::format("{}", line.*member); },
          [=](CaseLine& line, const std::string& text) { line.*member = read_number<Number>(name, text); },
          tries,
          shown};
}

// Makes a key for a number inside a member.
template <typename Member, typename Number>
Key number_key(const char* name, unsigned ops, Member CaseLine::* member, Number Member::* number,
               const char* tries, Shown shown = {}) {
  return {name,
          ops,
          Reach::Experts,
          [=](const CaseLine& line) { return fmt::format("{}", line.*member.*number); },
          [=](CaseLine& line, const std::string& text) {
            line.*member.*number = read_number<Number>(name, text);
          },
          tries,
          shown};
}

template <typename Enum, size_t Count>
std::string every_name(const EnumNames<Enum, Count>& names) {
  return fmt::format("{}", fmt::join(names.names, "|"));
}

template <typename Enum, size_t Count>
Key choice_key(const char* name, unsigned ops, Reach reach, Enum CaseLine::* member,
               EnumNames<Enum, Count> names, Shown shown = {}) {
  names.kind = name;
  return {name,
          ops,
          reach,
          [=](const CaseLine& line) { return names.name(line.*member); },
          [=](CaseLine& line, const std::string& text) { line.*member = names.parse(text); },
          every_name(names),
          shown};
}

// The router's own reader knows its values.
Key router_key(const std::string& field, unsigned ops, const char* tries) {
  const auto get = [=](const CaseLine& line) -> std::string {
    const Params params = to_params(line.router);
    if (!params.has(field)) return "none";
    const Params::Value& value = params.entries().at(field);
    const auto* real = std::get_if<double>(&value);
    return real != nullptr ? fmt::format("{}", static_cast<float>(*real)) : to_string(value);
  };
  const auto set = [=](CaseLine& line, const std::string& text) {
    Params params = to_params(line.router);
    params.set(field, text);
    if (const auto real = to_number<float>(text)) params.set(field, double{*real});
    if (const auto whole = to_number<int64_t>(text)) params.set(field, *whole);
    if (field == "valid_tokens" && text == "none") params.erase(field);
    line.router = router_from_params(params);
  };
  return {"routing." + field, ops, Reach::Routing, get, set, tries};
}

void set_activation(CaseLine& line, const std::string& text) {
  const ActivationKind kind = kActivationNames.parse(text);
  if (kind == line.activation.kind) return;
  line.activation = {.kind = kind, .gated = kind != ActivationKind::Relu2};
  if (kind == ActivationKind::SiluStep) line.activation.limit = 7;
  if (kind == ActivationKind::Situ) line.activation = {.kind = kind, .alpha = 4, .beta = 25};
}

std::vector<Key> activation_keys() {
  return {
      {"activation", kActivated, Reach::Experts,
       [](const CaseLine& line) { return kActivationNames.name(line.activation.kind); }, set_activation,
       every_name(kActivationNames)},
      {"gated", kActivated | kExperts, Reach::Experts,
       [](const CaseLine& line) { return kFlagNames.name(line.activation.gated); },
       [](CaseLine& line, const std::string& text) { line.activation.gated = kFlagNames.parse(text); },
       "false"},
      number_key("alpha", kActivated, &CaseLine::activation, &Activation::alpha, "1.702 beta=1 limit=7"),
      number_key("beta", kActivated, &CaseLine::activation, &Activation::beta, kFromOthers),
      {"limit", kActivated, Reach::Experts,
       [](const CaseLine& line) {
         return line.activation.limit ? fmt::format("{}", *line.activation.limit) : "none";
       },
       [](CaseLine& line, const std::string& text) {
         line.activation.limit.reset();
         if (text != "none") line.activation.limit = read_number<float>("limit", text);
       },
       "1.5|7|10"},
  };
}

void set_shared_scheme(CaseLine& line, const std::string& text) {
  const Scheme shared = find_scheme(text);
  if (shared.fnuz && !line.scheme.fnuz) {
    refuse("a shared expert is fnuz only beside routed experts that are; use shared_scheme={}", shared.name);
  }
  line.shared_scheme = shared.name;
}

std::string get_shared_limit(const CaseLine& line) {
  if (!line.shared_limit) return "same";
  return *line.shared_limit == 0 ? "none" : fmt::format("{}", *line.shared_limit);
}

void set_shared_limit(CaseLine& line, const std::string& text) {
  line.shared_limit.reset();
  if (text != "same") line.shared_limit = text == "none" ? 0 : read_number<float>("shared_limit", text);
}

std::vector<Key> expert_keys() {
  using L = CaseLine;
  constexpr Reach kReach = Reach::Experts;
  return {
      choice_key("weight_on", kLayer, kReach, &L::weight_on, kWeightOnNames),
      number_key("routed_scale", kLayer, kReach, &L::routed_scale, "0.5|2|2.5|2.827"),
      number_key("latent", kLayer, kReach, &L::latent, "32|128|64 latent_norm=true|128 latent_bias=true"),
      choice_key("latent_norm", kLayer, kReach, &L::latent_norm, kFlagNames),
      choice_key("latent_bias", kLayer, kReach, &L::latent_bias, kFlagNames),
      choice_key("expert_bias", kExperts, kReach, &L::expert_bias, kFlagNames),
      choice_key("scales", kLayer | bit(Op::Quantize) | bit(Op::ActivationQuantize), kReach,
                 &L::static_scales, kScaleNames),
      choice_key("split_scales", kExperts, kReach, &L::split_scales, kFlagNames),
      choice_key("zero_points", kExperts | bit(Op::Gemm), kReach, &L::zero_points, kFlagNames),
      choice_key("negative_scales", kExperts | bit(Op::Gemm), kReach, &L::negative_scales, kFlagNames),
      choice_key("unsummed", kLayer, kReach, &L::unsummed, kFlagNames),
      {"layout", bit(Op::Layout), kReach, [](const L& line) { return line.layout; },
       [](L& line, const std::string& text) {
         const std::vector<WeightLayoutInfo> layouts = weight_layouts();
         std::vector<std::string> steps = split_list(text, '+');
         for (std::string& step : steps) step = find_by_name(layouts, step, "layout").name;
         line.layout = join(steps, "+");
       },
       kFromOthers},
      choice_key("shared", kLayer, kReach, &L::shared, kSharedExpertNames),
      number_key("shared_intermediate", kLayer, kReach, &L::shared_intermediate, "128|256|384"),
      {"shared_scheme", kLayer, kReach, [](const L& line) { return line.shared_scheme; }, set_shared_scheme,
       "bf16|fp8_block"},
      number_key("shared_group_size", kLayer, kReach, &L::shared_group_size, "32|64"),
      {"shared_limit", kLayer, kReach, get_shared_limit, set_shared_limit, "none|2|16"},
      number_key("tp", kLayer, &L::tp, &Rank::size, "2|2 tp_rank=1"),
      number_key("tp_rank", kLayer, &L::tp, &Rank::index, kFromOthers),
      choice_key("partial_blocks", kLayer, kReach, &L::partial_blocks, kPartialBlocksNames),
      number_key("ep", kOnOneRank, &L::ep, &Rank::size, "2|2 ep_rank=1|3 ep_rank=1|8 ep_rank=7"),
      number_key("ep_rank", kOnOneRank, &L::ep, &Rank::index, kFromOthers),
      choice_key("placement", kOnOneRank, kReach, &L::placement, kPlacementNames),
      number_key("capacity", kLayer, kReach, &L::capacity, kFromOthers),
  };
}

std::vector<Key> routing_keys() {
  using L = CaseLine;
  std::vector<Key> keys{choice_key("route", kRouted, Reach::Routing, &L::route, kRouteFromNames)};
  // The named routers bring the values that go together.
  const std::map<std::string, const char*> tries{
      {"logits_dtype", "bf16|fp16"}, {"nan", "zero"}, {"scale", "2.5"}, {"weight_dtype", "bf16"}};
  for (const char* field :
       {"logits_dtype", "score", "score_dtype", "nan", "bias_dtype", "n_group", "topk_group", "group_score",
        "mask", "post", "eps", "scale", "weight_dtype", "valid_tokens"}) {
    keys.push_back(router_key(field, kRouted, tries.contains(field) ? tries.at(field) : kFromOthers));
  }
  keys.push_back(router_key("n_shared", bit(Op::Route), "1"));
  keys.push_back(router_key("shared_weight", bit(Op::Route), kFromOthers));
  keys.insert(keys.end(),
              {
                  choice_key("bias", kRouted, Reach::Routing, &L::bias, kBiasDataNames),
                  choice_key("router_bias", kRouted, Reach::Routing, &L::router_bias, kFlagNames),
                  choice_key("expert_scale", kRouted, Reach::Routing, &L::expert_scale, kFlagNames),
                  number_key("zero_experts", kLayer, Reach::Routing, &L::zero_experts, "1|4|8"),
                  number_key("vocabulary", kRouted, Reach::Routing, &L::vocabulary, kFromOthers),
                  choice_key("load", kSlots | kGrouped, Reach::Tokens, &L::load, kLoadNames),
                  choice_key("logits", kRouted, Reach::Tokens, &L::logits, kLogitDataNames),
                  choice_key("ids", kRouted | bit(Op::Align), Reach::Tokens, &L::int64_ids, kIdNames),
              });
  return keys;
}

std::vector<Key> data_path_keys() {
  using L = CaseLine;
  constexpr Reach kReach = Reach::Tokens;
  return {
      choice_key("rows", kGrouped, kReach, &L::rows, kRowFormNames),
      number_key("alignment", kGrouped | bit(Op::Align), kReach, &L::alignment, "16|64|256"),
      number_key("expected_rows", kGrouped, kReach, &L::expected_rows, "1|4096"),
      choice_key("quantized_x", kLayer, kReach, &L::quantized_x, kFlagNames),
      choice_key("scale_layout", kLayer | bit(Op::ActivationQuantize), kReach, &L::scale_layout,
                 kScaleLayoutNames),
      choice_key("dispatch", kLayer, kReach, &L::dispatch, kDispatchNames),
      number_key("redundant", kLayer, Reach::Experts, &L::redundant, "1|4|9"),
      choice_key("replica_choice", kLayer, kReach, &L::replica_choice, kReplicaChoiceNames),
  };
}

std::vector<Key> size_keys() {
  using L = CaseLine;
  constexpr Shown kShown = Shown::WithoutModel;
  return {
      number_key("experts", kSlots | kGrouped | kExperts, Reach::Experts, &L::experts, kFromOthers, kShown),
      number_key("top_k", kSlots, &L::router, &Router::top_k, kFromOthers, kShown),
      number_key("hidden", ~(kActivationAlone | bit(Op::Align)), Reach::Experts, &L::hidden, kFromOthers,
                 kShown),
      number_key("intermediate", kActivated | kExperts | bit(Op::Gemm), Reach::Experts, &L::intermediate,
                 kFromOthers, kShown),
  };
}

std::vector<Key> data_keys() {
  using L = CaseLine;
  constexpr unsigned kRows = kRouted | bit(Op::Quantize);
  return {
      number_key("ranks", kLayer, Reach::Tokens, &L::ranks, kFromOthers),
      choice_key("spread", kLayer, Reach::Tokens, &L::spread, kSpreadNames),
      choice_key("rank_scales", kLayer, Reach::Tokens, &L::rank_scales, kRankScalesNames),
      number_key("tokens", ~bit(Op::Layout), Reach::Tokens, &L::tokens, kFromOthers, Shown::Always),
      number_key("nan_rows", kRouted, Reach::Tokens, &L::nan_rows, kFromOthers),
      number_key("row_padding", kRows, Reach::Tokens, &L::row_padding, "8|24|64|128"),
      number_key("sample", kLayer, Reach::Tokens, &L::sample, kFromOthers),
      choice_key("data", kAllOps, Reach::Experts, &L::data, kDataNames, Shown::Always),
      number_key("x_std", kRows, Reach::Experts, &L::x_std, kFromOthers),
      number_key("w13_std", kLayer, Reach::Experts, &L::w13_std, kFromOthers),
      number_key("w2_std", kLayer, Reach::Experts, &L::w2_std, kFromOthers),
      number_key("seed", kAllOps, Reach::Experts, &L::seed, kFromOthers, Shown::Always),
      number_key("token_seed", ~bit(Op::Layout), Reach::Tokens, &L::token_seed, kFromOthers),
      number_key("v", kAllOps, Reach::Experts, &L::version, kFromOthers, Shown::Always),
  };
}

// The keys stand in the order in which they are set and printed. Setting a key may change the defaults of
// later ones.
const std::vector<Key>& all_keys() {
  static const std::vector<Key> keys = [] {
    std::vector<Key> all;
    for (const auto& part :
         {size_keys(), activation_keys(), expert_keys(), routing_keys(), data_path_keys(), data_keys()}) {
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }();
  return keys;
}

using Words = std::map<std::string, std::string>;

// A word without '=' is a scheme or a model.
std::string key_of_bare_word(const std::string& word) {
  if (is_scheme_name(word)) return "scheme";
  for (const Model& model : model_presets()) {
    if (same_name(word, model.name)) return "model";
  }
  if (misspelt_model(word) != nullptr) return "model";  // find_model() then names the right spelling
  // The nearest name among the models may well be another family's, so only schemes are suggested.
  std::vector<std::string> known = scheme_names();
  known.emplace_back("and the models of `moecheck list`");
  refuse_unknown("scheme or model", word, known);
}

std::string known_key(const std::string& typed) {
  std::vector<std::string> known{"op", "model", "scheme", "dtype", "fnuz", "group_size", "routing", "rank"};
  for (const Key& key : all_keys()) known.push_back(key.name);
  for (const std::string& name : known) {
    if (same_name(typed, name)) return name;
    if (same_name("routing." + typed, name) && typed != "scale")
      refuse("unknown key '{}'; did you mean '{}'?", typed, name);
  }
  refuse_unknown("key", typed, known);
}

// A line that is pasted from a page or read from a file brings no-break spaces and byte order marks.
std::string plainly_spaced(std::string_view text) {
  constexpr auto kBlanks = std::to_array<std::string_view>({"\t", "\n", "\r", "\xC2\xA0", "\xEF\xBB\xBF"});
  std::string spaced;
  while (!text.empty()) {
    const auto* blank =
        std::ranges::find_if(kBlanks, [&](std::string_view bytes) { return text.starts_with(bytes); });
    const bool is_blank = blank != kBlanks.end();
    if (const auto byte = static_cast<uint8_t>(text.front()); !is_blank && (byte < ' ' || byte > '~')) {
      refuse("a case line is plain ASCII, and this one has the byte {:#04x} after '{}'", byte, spaced);
    }
    spaced += is_blank ? ' ' : text.front();
    text.remove_prefix(is_blank ? blank->size() : 1);
  }
  return spaced;
}

Words read_words(std::string_view text) {
  if (text.size() > kLongestLine) refuse("a case line is longer than the limit, {} bytes", kLongestLine);
  Words words;
  for (const std::string& word : split_list(plainly_spaced(text), ' ')) {
    const size_t equals = word.find('=');
    const bool bare = equals == std::string::npos;
    const std::string key = bare ? key_of_bare_word(word) : known_key(word.substr(0, equals));
    const std::string value = bare ? word : word.substr(equals + 1);
    if (value.empty()) refuse("the key '{0}' needs a value, as in {0}=VALUE, with no spaces", key);
    if (!words.emplace(key, value).second && words[key] != value) {
      refuse("a case line gives {} twice: '{:.80}' and '{:.80}'", key, words[key], value);
    }
  }
  return words;
}

std::optional<std::string> take(Words& words, const std::string& key) {
  auto entry = words.extract(key);
  return entry ? std::optional(entry.mapped()) : std::nullopt;
}

bool applies(const Key& key, Op op) { return (key.ops & bit(op)) != 0; }

void apply_model(CaseLine& line, const Model& model) {
  line.experts = model.experts;
  line.hidden = model.hidden;
  line.intermediate = model.intermediate;
  line.latent = model.latent;
  line.latent_norm = model.latent_eps.has_value();
  line.router = model.router;
  line.activation = model.activation;
  line.weight_on = model.weight_on;
  line.expert_bias = model.expert_biases;
  line.router_bias = model.router_bias;
  line.expert_scale = model.expert_scale;
  line.zero_experts = model.zero_experts;
  line.bias = model.selection_bias ? BiasData::Small : BiasData::None;
  if (model.shared_intermediate > 0)
    line.shared = model.shared_gate ? SharedExpert::Gated : SharedExpert::Separate;
}

CaseLine default_line(Op op, const std::string& model, const Scheme& scheme) {
  CaseLine line{.op = op, .scheme = scheme};
  line.router = {.top_k = 2, .post = Normalization::Sum};
  if (!model.empty()) {
    line.model = find_model(model).name;
    apply_model(line, find_model(model));
  }
  line.static_scales = needs_static_scales(scheme);
  if (op == Op::Route) line.route = RouteFrom::Logits;
  if (op == Op::Layout) line.layout = "canonical";
  return line;
}

Scheme read_scheme(Words& words, const std::string& model) {
  SchemeOptions options;
  if (const auto dtype = take(words, "dtype")) options.dtype = &find_format(*dtype);
  if (const auto fnuz = take(words, "fnuz")) options.fnuz = kFlagNames.parse(*fnuz);
  if (const auto size = take(words, "group_size"))
    options.group_size = read_number<int64_t>("group_size", *size);
  return find_scheme(take(words, "scheme").value_or(model.empty() ? "bf16" : find_model(model).scheme),
                     options);
}

// routing=NAME stands for that router's keys, which are what the line prints.
void apply_named_router(CaseLine& line, const std::string& name) {
  if ((kRouted & bit(line.op)) == 0) refuse("op {} takes no routing", kOpNames.name(line.op));
  const NamedRouter& named = find_router(name);
  line.router = named.router;
  line.route = RouteFrom::Logits;
  line.bias = named.bias ? BiasData::Small : BiasData::None;
  line.router_bias = named.router_bias;
  line.vocabulary = named.hash ? 1024 : 0;
}

// A result's line says whose rows were judged. It takes all ranks to run it, so the case has no such key.
void check_named_rank(const CaseLine& line, const std::string& text) {
  if (line.ranks == 0) refuse("rank needs ranks=N; for one rank's part of a sum, use ep and ep_rank");
  const auto rank = read_number<int64_t>("rank", text);
  if (rank < 0 || rank >= line.ranks) refuse("rank must be from 0 to {}, not {}", line.ranks - 1, rank);
}

// The scheme in which the line's preset has its shared expert, beside routed weights as they were released.
// Empty if that is the routed experts' own.
std::string preset_shared_scheme(const CaseLine& line) {
  if (line.model.empty() || line.op != Op::MoeLayer || line.shared != SharedExpert::Separate) return "";
  const Model& model = find_model(line.model);
  return line.scheme.weights == find_scheme(model.scheme).weights ? model.shared_scheme : "";
}

// A preset's shared scheme is no default of recipe 1, whose lines must keep their bytes. Like routing=NAME,
// it is short for a key that the canonical line then spells out.
enum class PresetShared : uint8_t { Add, Leave };

// Not yet checked. It leaves "rank" in `words`.
CaseLine read_line(Words& words, PresetShared preset_shared) {
  const Op op = kOpNames.parse(take(words, "op").value_or("moe_layer"));
  const std::string model = take(words, "model").value_or("");
  CaseLine line = default_line(op, model, read_scheme(words, model));
  if (const auto router = take(words, "routing")) apply_named_router(line, *router);
  for (const Key& key : all_keys()) {
    const std::optional<std::string> value = take(words, key.name);
    if (!value) continue;
    if (!applies(key, op)) refuse("op {} takes no key '{}'", kOpNames.name(op), key.name);
    key.set(line, *value);
  }
  if (preset_shared == PresetShared::Add && line.shared_scheme.empty())
    line.shared_scheme = preset_shared_scheme(line);
  return line;
}

// Like routing=NAME, the usual way is short for a key that the canonical line spells out.
void settle_partial_blocks(CaseLine& line) {
  check_sizes(line);
  const PartialBlocks usual =
      line.op == Op::MoeLayer ? usual_partial_blocks(expert_widths(line), line.tp.size) : PartialBlocks::None;
  if (usual == PartialBlocks::None || line.partial_blocks == PartialBlocks::None) line.partial_blocks = usual;
}

CaseLine from_words(Words words, PresetShared preset_shared) {
  CaseLine line = read_line(words, preset_shared);
  settle_partial_blocks(line);
  check_case_line(line);
  if (const auto rank = take(words, "rank")) check_named_rank(line, *rank);
  return line;
}

// The keys up to `reach`, with the op, the model and the scheme.
std::string print(const CaseLine& line, Reach reach) {
  std::vector<std::string> words;
  if (line.op != Op::MoeLayer) words.push_back("op=" + kOpNames.name(line.op));
  if (!line.model.empty()) words.push_back(line.model);
  words.push_back(scheme_label(line.scheme));
  const Scheme plain = find_scheme(line.scheme.name);
  if (line.scheme.dtype != plain.dtype) words.push_back(fmt::format("dtype={}", line.scheme.dtype->name));
  if (line.scheme.group_size() != plain.group_size()) {
    words.push_back(fmt::format("group_size={}", line.scheme.group_size()));
  }
  CaseLine so_far = default_line(line.op, line.model, line.scheme);
  for (const Key& key : all_keys()) {
    if (!applies(key, line.op) || key.reach > reach) continue;
    // These are slow to read, and most lines leave the router as its preset has it.
    if (key.name.starts_with("routing.") && line.router == so_far.router) continue;
    const std::string value = key.get(line);
    const bool changed = value != key.get(so_far);
    if (changed) key.set(so_far, value);
    if (changed || key.shown == Shown::Always || (key.shown == Shown::WithoutModel && line.model.empty())) {
      words.push_back(key.name + "=" + value);
    }
  }
  return join(words, " ");
}

void drop_options_of_old_scheme(Words& words, const Scheme& old, const Scheme& scheme) {
  if (scheme.group_size() == 0 || weight_format_name(scheme) != weight_format_name(old))
    words.erase("group_size");
  if (!words.contains("shared_scheme")) words.erase("shared_group_size");
  if (!scheme.weights.scaled()) {
    words.erase("dtype");
    // A 16-bit shared expert has the layer's dtype, which the new scheme sets.
    const auto shared = words.find("shared_scheme");
    if (shared != words.end() && !find_scheme(shared->second).weights.scaled()) words.erase(shared);
  }
  if (!scheme.weights.zero_point) {
    words.erase("zero_points");
    words.erase("negative_scales");
  }
  if (!scheme.activations.takes_static_scale()) words.erase("scales");
  if (!scheme.activations.per_tensor()) words.erase("rank_scales");
  if (!scheme.activations.scaled()) words.erase("quantized_x");
  if (words.contains("scale_layout") &&
      !has_scale_layout(scheme.activations, kScaleLayoutNames.parse(words["scale_layout"])))
    words.erase("scale_layout");
  if (!scheme.weights.takes_static_scale()) words.erase("split_scales");
}

void drop_options_of_old_shared(Words& words, SharedExpert shared) {
  if (shared == SharedExpert::None || shared == SharedExpert::Fused) {
    for (const char* key : {"shared_scheme", "shared_group_size", "shared_limit"}) words.erase(key);
  }
  if (shared == SharedExpert::None) words.erase("shared_intermediate");
}

}  // namespace

CaseLine parse_case_line(std::string_view text) {
  Words words = read_words(text);
  if (words.empty()) refuse("the case line is empty; try 'qwen3-30b-a3b fp8_block tokens=16'");
  const PresetShared preset_shared = words.contains("v") ? PresetShared::Leave : PresetShared::Add;
  return from_words(std::move(words), preset_shared);
}

CaseLine compose_case_line(std::span<const std::string> parts) {
  Words words;
  for (const std::string& part : parts) {
    for (auto& [key, value] : read_words(part)) words[key] = std::move(value);
  }
  const CaseLine line = read_line(words, words.contains("v") ? PresetShared::Leave : PresetShared::Add);
  check_sizes(line);
  return round_up_sizes(line, {});
}

std::string to_string(const CaseLine& line) { return print(line, Reach::Tokens); }

std::vector<std::vector<std::string>> options_to_try(Op op) {
  std::vector<std::vector<std::string>> options;
  for (const Key& key : all_keys()) {
    if (!applies(key, op) || key.tries.empty()) continue;
    for (std::string& words : options.emplace_back(split_list(key.tries, '|')))
      words.insert(0, key.name + "=");
  }
  return options;
}

std::string expert_identity(const CaseLine& line) {
  // A lattice's weights are thinned to suit the router's.
  return print(line, is_lattice(line.data) ? Reach::Routing : Reach::Experts);
}

CaseLine with_keys(const CaseLine& line, std::string_view words) {
  Words changes = read_words(words);
  Words old = read_words(to_string(line));
  if (changes.contains("scheme"))
    drop_options_of_old_scheme(old, line.scheme, find_scheme(changes["scheme"]));
  if (changes.contains("model")) {
    for (const Key& key : size_keys()) old.erase(key.name);
  }
  if (changes.contains("routing")) {
    std::erase_if(
        old, [](const auto& word) { return word.first.starts_with("routing.") || word.first == "bias"; });
  }
  if (changes.contains("shared_scheme")) old.erase("shared_group_size");
  if (changes.contains("tp") && line.partial_blocks == PartialBlocks::Refine) old.erase("partial_blocks");
  if (changes.contains("shared"))
    drop_options_of_old_shared(old, kSharedExpertNames.parse(changes["shared"]));
  const bool follows_preset = line.shared_scheme == preset_shared_scheme(line);
  if (follows_preset) old.erase("shared_scheme");
  changes.merge(old);
  return from_words(std::move(changes), follows_preset ? PresetShared::Add : PresetShared::Leave);
}

CaseLine case_line_for(const Model& model) {
  CaseLine line = default_line(
      Op::MoeLayer, "", find_scheme(model.scheme, {.dtype = model.dtype, .group_size = model.group_size}));
  apply_model(line, model);
  line.shared_scheme = model.shared_scheme;
  line.shared_group_size = model.shared_group_size;
  line.shared_limit = model.shared_limit;
  line.static_scales = line.static_scales || model.static_scales;
  line.zero_points = model.zero_points;
  line.vocabulary = model.vocabulary;
  if (model.vocabulary > 0) line.route = RouteFrom::Logits;
  if (model.shared_intermediate != model.intermediate) line.shared_intermediate = model.shared_intermediate;
  check_case_line(line);
  return line;
}

}  // namespace moecheck
