#include "harness/identify/identify.h"

#include <algorithm>
#include <numeric>

#include "cases/generate/recipe.h"
#include "harness/identify/designs.h"
#include "harness/identify/profile_change.h"
#include "harness/identify/rival_search.h"
#include "harness/identify/search.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/layer/named_profiles.h"

namespace moecheck {
namespace {

constexpr std::array kLessonData{Data::Dense, Data::Means, Data::Wide, Data::Tiny, Data::Ties, Data::Zeros};
constexpr std::array kConfirmationData{Data::Dense,    Data::Normal,  Data::Outliers,  Data::Means,
                                       Data::Constant, Data::LowRank, Data::Zeros,     Data::Wide,
                                       Data::Tiny,     Data::Ties,    Data::Saturating};
constexpr int64_t kLessonTokens = 16;
constexpr int64_t kConfirmedTokens = 64;
constexpr int64_t kFullSizeTokens = 8;
constexpr int64_t kMostConfirmations = 8;
// A wrong rounding point changes a fifth of a probe's outputs or more, and a wrong order of summation fewer
// than this.
constexpr double kShareOfLastBits = 0.05;

// Probes keep the tokens, experts and top_k, by which kernels choose their tiles. Sizes are cut, since the
// search runs the reference thousands of times and each probe sends all the experts.
CaseLine shape_to_probe(CaseLine line, const SizeMultiples& multiples) {
  const CaseLine whole = line;
  line.hidden = std::min<int64_t>(line.hidden, line.experts > 32 ? 256 : 512);
  line.intermediate = std::min<int64_t>(line.intermediate, 256);
  if (line == whole) return line;
  if (line.shared == SharedExpert::Separate || line.shared == SharedExpert::Gated)
    line.shared_intermediate = line.intermediate;
  line = round_up_sizes(line, multiples);
  return line.hidden <= whole.hidden && line.intermediate <= whole.intermediate ? line : whole;
}

// Spread evenly, with the first and the last.
std::vector<int64_t> spread_tokens(int64_t tokens, int64_t most) {
  std::vector<int64_t> rows(std::min(tokens, most));
  for (int64_t i = 1; i < std::ssize(rows); ++i) rows[i] = i * (tokens - 1) / (std::ssize(rows) - 1);
  return rows;
}

class Investigation {
 public:
  Investigation(const BlackBox& box, const CaseLine& line, const IdentifyOptions& options)
      : box_(box),
        whole_(line),
        layer_(shape_to_probe(line, options.multiples)),
        full_size_(whole_ != layer_.line() && estimate_cost(whole_).weight_bytes <= kMostFullSizeBytes),
        space_{line, options.arch, options.declared},
        search_(choices_for(space_), first_guess(space_)) {
    result_.probed = result_.confirmed = layer_.line();
  }

  Identification run() {
    if (!is_deterministic()) {
      result_.finding = Finding::NotDeterministic;
      return result_;
    }
    const bool confirmed = space_.declared ? sketch() : probe() && confirm();
    result_.finding = confirmed ? Finding::Identified : Finding::NothingFits;
    if (confirmed && !space_.declared) report_rivals();
    result_.profile = search_.best();
    tally();
    if (!confirmed) explain_misfit();
    return result_;
  }

 private:
  // A profile that fits all that the search has seen, as well as the best does.
  struct Rival {
    std::string choice;  // empty for a named profile
    std::string label;
    Profile profile;
  };
  using Observations = std::vector<Observation>;

  Tensor call(const Case& test) {
    ++result_.calls;
    return box_(test);
  }

  bool is_deterministic() {
    constexpr int kReruns = 3;
    const Case test = layer_.calls(dense_probe(layer_, layer_.random("reruns"), kLessonTokens)).front();
    const std::vector<float> first = to_floats(call(test));
    for (int rerun = 0; rerun < kReruns; ++rerun) {
      const std::vector<float> again = to_floats(call(test));
      const int64_t same =
          std::transform_reduce(first.begin(), first.end(), again.begin(), int64_t{0}, std::plus(),
                                [](float a, float b) { return same_bits(a, b) ? 1 : 0; });
      if (same == std::ssize(first)) continue;
      result_.tallies = {{"the same call again", std::ssize(first), std::ssize(first) - same}};
      return false;
    }
    return true;
  }

  Observations observe(const ProbeLayer& layer, const Probes& probes) {
    Observations observations;
    for (const Probe& probe : probes) {
      const std::vector<Case> calls = layer.calls(probe);
      std::vector<Problem> models = layer.models(probe);
      for (size_t i = 0; i < calls.size(); ++i) {
        const Tensor out = call(calls[i]).slice(0, models[i].find("x").dim(0));
        observations.push_back({probe.kind, std::move(models[i]), std::nullopt, to_floats(out)});
      }
    }
    return observations;
  }

  // Weights are made once, and only for so many experts. Small batches come several times.
  Observations observe_generated(ProbeKind kind, CaseLine line, Data data, const Random& random,
                                 int64_t tokens) {
    if ((data == Data::Ties || data == Data::Saturating) && !line.scheme.activations.scaled()) return {};
    line.data = data;
    line.seed = random.below(static_cast<int64_t>(data), 1 << 30);
    const std::shared_ptr<const ExpertStore> store = generate(line).problem.experts;
    std::vector<TensorMap> experts;
    for (int64_t i = 0; i < std::min<int64_t>(line.experts, 4); ++i) experts.push_back(store->expert(i));
    const std::vector<int64_t> compared = spread_tokens(line.tokens, tokens);
    Observations observations;
    for (; line.token_seed * line.tokens < tokens; ++line.token_seed) {
      Case test = generate(line);
      test.problem.experts = repeated_experts(experts, line.experts);
      test.weights_id += " repeated";
      observations.push_back({kind, test.problem, compared, to_floats(call(test).gather(compared))});
    }
    return observations;
  }

  void learn(Observations observations) {
    for (Observation& observation : observations) search_.add(std::move(observation));
  }
  void ask(const Probes& probes) { learn(observe(layer_, probes)); }

  bool knows_roundings() const {
    if (!space_.declared) return false;
    const Profile& declared = *space_.declared;
    const bool knows_quantizers =
        !declared.is_open(ProfileField::XQuant) && !declared.is_open(ProfileField::ActQuant);
    return !declared.is_open(ProfileField::Round) &&
           (knows_quantizers || !whole_.scheme.activations.scaled());
  }

  // Beside those, only GEMM1 narrows a bound by much.
  bool has_nothing_to_gain() const {
    return knows_roundings() && space_.declared.value().is_open(ProfileField::Gemm1) &&
           std::ranges::count(search_.choices(), ExpertStep::First, &Choice::gemm) == 0;
  }

  // Each round of probes is aimed with what the rounds before it found.
  void probe_each_choice() {
    ask(sum_probes(layer_));
    ask(tie_probes(layer_));
    ask({activation_probe(layer_)});
    if (!knows_roundings()) search_.sweep();
    ask({aimed_activation_probe(layer_, search_.best())});
    if (!knows_roundings()) search_.sweep();
    ask(gemm1_probes(layer_, search_.best()));
    ask(gemm2_probes(layer_, search_.best()));
    search_.sweep();
    if (!space_.declared || !is_known_architecture(space_.arch)) search_.fit_units();
    if (space_.declared) search_.give_up_on_misfit_gemms();
    if (has_nothing_to_gain()) return;
    if (search_.best().gemm1.narrow_splits) ask(gemm1_probes(layer_, search_.best()));
    if (search_.best().gemm2.narrow_splits) ask(gemm2_probes(layer_, search_.best()));
    ask({dense_probe(layer_, layer_.random("dense"), 8)});
    ask(table_probes(layer_));
    const Profile& best = search_.best();
    if (layer_.scheme().activations.scaled() || best.gemm1_quant || best.route_quant)
      ask(floor_probes(layer_));
    if (!search_.fits(best)) search_.sweep();
  }

  // The cases that the profile is then held to do the work of the last bits' probes, and of the confirmation.
  bool sketch() {
    probe_each_choice();
    if (has_nothing_to_gain()) return false;
    if (search_.settle_quickly()) return true;
    // A last bit of one choice may show only in the probes of another.
    constexpr int64_t kFewOutputs = 32;
    int64_t differing = 0;
    for (size_t i = 0; i < search_.observations().size(); ++i)
      differing += search_.misfit(search_.best(), i).differing;
    return differing <= kFewOutputs && search_.descend(Breadth::Near);
  }

  // The other formulas that are as near to the answers so far as the best's.
  std::vector<Profile> rival_maths() {
    const Choice& choice = *std::ranges::find(search_.choices(), "act_math", &Choice::name);
    return search_.nearest_values(choice,
                                  {ProbeKind::Activation, ProbeKind::Table, ProbeKind::ActivationEdge});
  }

  bool probe() {
    probe_each_choice();
    const Profile& best = search_.best();
    ask(edge_probes(layer_, best));
    // Another act_math has other edges.
    std::set<std::string> aimed;
    while (aimed.insert(best.act_math.text(whole_.activation.kind)).second) {
      ask(activation_edge_probes(layer_, best, rival_maths()));
      if (!search_.settle()) return false;
    }
    ask(hard_probes(layer_.random("hard"), 3, 2));
    for (const Data data : kLessonData)
      learn(observe_generated(ProbeKind::Confirmation, layer_.line(), data, layer_.random("lessons"),
                              kLessonTokens));
    return search_.settle();
  }

  // So many draws of each pattern of cancellation.
  Probes hard_probes(const Random& random, int64_t draws, int64_t tokens) const {
    Probes probes;
    for (int64_t draw = 0; draw < draws; ++draw) {
      for (const HardData kind : {HardData::FirstCancels, HardData::SecondCancels})
        probes.push_back(hard_probe(layer_, search_.best(), kind, {random[std::ssize(probes)], tokens}));
    }
    for (int64_t draw = 0; draw < ceil_div(draws, 3); ++draw)
      probes.push_back(hard_probe(layer_, search_.best(), HardData::RoutesCancel,
                                  {random[std::ssize(probes)], 4 * tokens}));
    return probes;
  }

  // After a miss the search learns from it, and the profile that it then finds must pass everything anew.
  bool confirm() {
    for (int64_t attempt = 0; attempt < kMostConfirmations; ++attempt) {
      const Random random = layer_.random("confirmation")[attempt];
      if (holds_at_full_size(random) && outlasts_rivals(random) && holds_on_fresh_data(random)) return true;
      const auto heir =
          std::ranges::find_if(rivals_, [&](const Rival& rival) { return search_.fits(rival.profile); });
      if (heir != rivals_.end()) search_.adopt(heir->profile);
      if (!search_.settle()) return false;
    }
    return false;
  }

  // The search keeps these, since a deeper GEMM tells intervals from splits.
  bool holds_at_full_size(const Random& random) {
    if (!full_size_ || held_at_full_size_) return true;
    result_.confirmed = whole_;
    learn(
        observe_generated(ProbeKind::FullSize, whole_, Data::Dense, random.of("full size"), kFullSizeTokens));
    held_at_full_size_ = search_.fits(search_.best());
    return held_at_full_size_;
  }

  bool outlasts_rivals(const Random& random) {
    rivals_.clear();
    find_named();
    find_alternatives();
    std::vector<Profile> profiles;
    profiles.reserve(rivals_.size());
    for (const Rival& rival : rivals_) profiles.push_back(rival.profile);
    const size_t first = search_.observations().size();
    ask(probes_against_rivals(layer_, search_.best(), profiles, random.of("hunt")));
    const auto answers = std::span(search_.observations()).subspan(first);
    std::erase_if(rivals_, [&](const Rival& rival) { return !agrees(answers, rival.profile); });
    return search_.fits(search_.best());
  }

  static bool agrees(std::span<const Observation> observations, const Profile& profile) {
    return std::ranges::all_of(
        observations, [&](const Observation& one) { return differing_outputs(one, profile).empty(); });
  }

  // The search gets only a call that differs, or it would run every profile on all of them.
  bool passes(Observations observations) {
    for (Observation& observation : observations) {
      if (!differing_outputs(observation, search_.best()).empty()) {
        search_.add(std::move(observation));
        passed_.clear();
        return false;
      }
      passed_.push_back(std::move(observation));
    }
    return true;
  }

  // The search knows only the rivals that differ in one choice. This tests against any profile at all.
  bool holds_on_fresh_data(const Random& random) {
    const Profile& best = search_.best();
    CaseLine reseeded = layer_.line();
    reseeded.seed = random.of("designs").below(0, 1 << 30);
    const ProbeLayer other(reseeded);
    if (!passes(observe(layer_, hard_probes(random.of("hard"), 9, 8))) ||
        !passes(observe(other, sum_probes(other))) || !passes(observe(other, tie_probes(other))))
      return false;
    for (int64_t draw = 0; draw < 2; ++draw) {
      if (!passes(observe(layer_, sum_edge_probes(layer_, best, random.of("edges")[draw])))) return false;
    }
    return std::ranges::all_of(kConfirmationData, [&](Data data) {
      return passes(
          observe_generated(ProbeKind::Confirmation, layer_.line(), data, random, kConfirmedTokens));
    });
  }

  // A known pipeline's fields say more than an equivalent of them.
  void find_named() {
    const Problem problem = generate(result_.confirmed).problem;
    for (const NamedProfileInfo& info : named_profiles()) {
      std::optional<Profile> named = named_profile(info.name, problem);
      if (!named || !is_complete(*named, problem)) continue;
      named->name = search_.best().name;
      if (!search_.fits(*named)) continue;
      if (rivals_.empty()) search_.adopt(*named);
      rivals_.push_back({"", info.name, *named});
    }
  }

  void find_alternatives() {
    const bool named = !rivals_.empty();
    for (const Choice& choice : search_.choices()) {
      const std::vector<Profile> values = search_.rivals(choice);
      // The most plausible one needs the fewest excuses.
      if (!named && !values.empty() && search_.fits(values.front())) search_.adopt(values.front());
      for (const Profile& value : values) {
        std::string change = describe_change(search_.best(), value);
        if (!change.empty()) rivals_.push_back({choice.name, std::move(change), value});
      }
    }
  }

  void report_rivals() {
    for (const Rival& rival : rivals_) {
      if (rival.choice.empty()) {
        if (rival.profile == search_.best() || agrees(passed_, rival.profile))
          result_.named.push_back(rival.label);
        continue;
      }
      if (result_.undecided.empty() || result_.undecided.back().choice != rival.choice)
        result_.undecided.push_back({rival.choice});
      result_.undecided.back().alternatives.push_back(rival.label);
    }
  }

  void tally() {
    std::map<ProbeKind, ProbeTally> tallies;
    for (size_t i = 0; i < search_.observations().size(); ++i) {
      const Observation& observation = search_.observations()[i];
      ProbeTally& sum = tallies[observation.kind];
      sum.outputs += std::ssize(observation.out);
      sum.differing += search_.misfit(search_.best(), i).differing;
    }
    for (const Observation& observation : passed_) {
      tallies[observation.kind].outputs += std::ssize(observation.out);
      result_.confirmed_outputs += std::ssize(observation.out);
    }
    for (auto& [kind, sum] : tallies) {
      sum.name = kProbeKindNames.name(kind);
      result_.tallies.push_back(sum);
    }
  }

  bool agrees_on(const std::vector<ProbeKind>& kinds, double share_that_may_differ = 0) const {
    return std::ranges::none_of(result_.tallies, [&](const ProbeTally& tally) {
      return static_cast<double>(tally.differing) >
                 share_that_may_differ * static_cast<double>(tally.outputs) &&
             std::ranges::count(kinds, kProbeKindNames.parse(tally.name)) > 0;
    });
  }

  void find_odd_gates() {
    for (const Observation& observation : search_.observations()) {
      if (observation.kind != ProbeKind::Table || whole_.unsummed) continue;
      const std::vector<float> x = to_floats(observation.problem.find("x"));
      for (const int64_t output : differing_outputs(observation, search_.best())) {
        if (output % layer_.line().hidden < layer_.line().intermediate)
          result_.odd_gates.push_back(x[output]);
      }
    }
    std::ranges::sort(result_.odd_gates);
    result_.odd_gates.erase(std::ranges::unique(result_.odd_gates).begin(), result_.odd_gates.end());
  }

  // Leaves open every field with a probe of its own that disagrees.
  void explain_misfit() {
    using enum ProbeKind;
    using Field = ProfileField;
    const std::vector<std::pair<Field, std::vector<ProbeKind>>> witnesses{
        {Field::Round, {Sum, Activation}},
        {Field::Combine, {Sum, SumEdge}},
        {Field::Gemm1, {Gemm1, Gemm1Edge, FullSize}},
        {Field::Gemm2, {Gemm2, Gemm2Edge, FullSize}},
        {Field::Epilogue, {Sum, Dense, Gemm1Edge, Gemm2Edge}},
        {Field::XQuant, {XTies, Floors, Gemm1Edge}},
        {Field::ActQuant, {ActTies, Activation, Floors, Gemm2Edge}},
        {Field::ActMath, {Activation, ActivationEdge, Table}}};
    Profile shown = search_.best();
    shown.name = "partly-identified";
    for (const auto& [field, kinds] : witnesses) {
      if (!agrees_on(kinds, field == Field::Round ? kShareOfLastBits : 0)) shown.open.insert(field);
    }
    // Parts that are added in 16 bits are legal only once declared, so they stay where the rest is open.
    const auto splits_alone = [](const GemmArithmetic& gemm) {
      return gemm.narrow_splits ? GemmArithmetic{.splits = gemm.splits, .narrow_splits = true}
                                : GemmArithmetic{};
    };
    if (shown.is_open(Field::Gemm1)) shown.gemm1 = splits_alone(shown.gemm1);
    if (shown.is_open(Field::Gemm2)) shown.gemm2 = splits_alone(shown.gemm2);
    if (!agrees_on({Activation})) shown.gemm1_quant.reset();
    if (!agrees_on({Sum})) shown.route_quant.reset();
    const bool complete = is_complete(shown, search_.observations().back().problem);
    if (!complete && shown.open.size() < witnesses.size() && agrees_on({Sum}, kShareOfLastBits))
      result_.shown = shown;
    if (agrees_on({Sum, ActTies})) find_odd_gates();
  }

  const BlackBox& box_;
  const CaseLine whole_;
  const ProbeLayer layer_;
  const bool full_size_;  // the probes are smaller than the layer, and the layer can be run
  bool held_at_full_size_ = false;
  const SearchSpace space_;
  Search search_;
  std::vector<Rival> rivals_;
  Observations passed_;  // fresh data on which the best agrees, and which the search has not seen
  Identification result_;
};

}  // namespace

CaseLine shape_to_identify(const CaseLine& line) {
  if (line.op != Op::MoeLayer) refuse("identify needs a moe_layer case, not op={}", kOpNames.name(line.op));
  if (!takes_plain_tokens(checked_layer_spec(line)) || line.redundant > 0)
    refuse(
        "identify chooses each token's x and routes, so it takes none of rows, quantized_x, dispatch and "
        "redundant");
  if (line.tokens == 0) refuse("identify needs at least one token");
  CaseLine shape = parse_case_line("bf16");
  shape.scheme = line.scheme;
  shape.router.top_k = line.top_k();
  shape.experts = std::max(line.experts / line.ep.size, line.top_k());
  shape.hidden = line.latent > 0 ? line.latent : line.hidden;
  shape.intermediate = line.intermediate / line.tp.size;
  shape.tokens = line.tokens;
  shape.activation = line.activation;
  shape.weight_on = line.weight_on;
  shape.expert_bias = line.expert_bias;
  shape.static_scales = line.static_scales;
  shape.split_scales = line.split_scales;
  shape.zero_points = line.zero_points;
  shape.unsummed = line.unsummed;
  shape.int64_ids = line.int64_ids;
  shape.capacity = line.capacity;
  shape.seed = line.seed;
  // No profile fixes the bits of a shared expert in another scheme.
  if (line.shared_scheme.empty() || same_name(line.shared_scheme, line.scheme.name))
    shape.shared = line.shared;
  if (shape.shared != SharedExpert::None && shared_width(line) != line.intermediate)
    shape.shared_intermediate = shared_width(line) / line.tp.size;
  check_case_line(shape);
  return shape;
}

Identification identify(const BlackBox& box, const CaseLine& line, const IdentifyOptions& options) {
  return Investigation(box, shape_to_identify(line), options).run();
}

}  // namespace moecheck
