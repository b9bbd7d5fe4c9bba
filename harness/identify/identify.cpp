#include "harness/identify/identify.h"

#include <algorithm>
#include <numeric>

#include "harness/identify/designs.h"
#include "harness/identify/search.h"
#include "harness/verdicts/compare.h"
#include "reference/core/error.h"
#include "reference/formats/convert.h"
#include "reference/layer/named_profiles.h"

namespace moecheck {
namespace {

constexpr std::array kConfirmationData{Data::Dense, Data::Means, Data::Wide,
                                       Data::Tiny,  Data::Ties,  Data::Zeros};
constexpr int64_t kConfirmedTokens = 16;
constexpr int64_t kFullSizeTokens = 8;
constexpr int64_t kMostConfirmations = 3;
constexpr double kMostFullSizeBytes = 2e9;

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

// The fields in which `other` differs, as "key=value ...". A rounding point is "+name" or "-name".
std::string describe_change(const Profile& profile, const Profile& other) {
  const auto fields = [](Profile copy) {
    copy.round.clear();
    Params params = to_params(copy);
    for (const char* key : {"gemm1_quant", "route_quant"}) params.set(key, params.text(key, "none"));
    for (const auto& [prefix, gemm] : {std::pair("gemm1.", copy.gemm1), std::pair("gemm2.", copy.gemm2)}) {
      params.merge({{"unit", gemm.unit},
                    {"interval", gemm.interval},
                    {"scaling", kScalingNames.name(gemm.scaling)},
                    {"splits", gemm.splits},
                    {"narrow_splits", gemm.narrow_splits}},
                   prefix);
    }
    for (const char* key : {"unit", "interval", "scaling", "splits", "narrow_splits"}) params.erase(key);
    return params.entries();
  };
  std::vector<std::string> changes;
  const Params::Entries before = fields(profile);
  for (const auto& [key, value] : fields(other)) {
    if (before.at(key) != value) changes.push_back(key + "=" + to_string(value));
  }
  std::vector<std::string> points;
  for (size_t i = 0; i < kRoundingPointNames.names.size(); ++i) {
    const auto point = static_cast<RoundingPoint>(i);
    if (profile.rounds(point) != other.rounds(point))
      points.push_back((other.rounds(point) ? "+" : "-") + kRoundingPointNames.name(point));
  }
  if (!points.empty()) changes.push_back("round=" + join(points));
  return join(changes, " ");
}

class Investigation {
 public:
  Investigation(const BlackBox& box, const CaseLine& line, const IdentifyOptions& options)
      : box_(box),
        whole_(line),
        layer_(shape_to_probe(line, options.multiples)),
        search_(choices_for(line, options.arch), first_guess(line)) {
    result_.probed = result_.confirmed = layer_.line();
  }

  Identification run() {
    if (!is_deterministic()) {
      result_.finding = Finding::NotDeterministic;
      return result_;
    }
    const bool confirmed = probe() && confirm();
    result_.finding = confirmed ? Finding::Identified : Finding::NothingFits;
    if (confirmed) {
      find_named();
      find_undecided();
    }
    result_.profile = search_.best();
    tally();
    if (!confirmed) explain_misfit();
    return result_;
  }

 private:
  Tensor call(const Case& test) {
    ++result_.calls;
    return box_(test);
  }

  bool is_deterministic() {
    constexpr int kReruns = 3;
    const Case test = layer_.calls(dense_probe(layer_, layer_.random("reruns"), kConfirmedTokens)).front();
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

  void ask(const Probes& probes) {
    for (const Probe& probe : probes) {
      const std::vector<Case> calls = layer_.calls(probe);
      std::vector<Problem> models = layer_.models(probe);
      for (size_t i = 0; i < calls.size(); ++i) {
        const Tensor out = call(calls[i]).slice(0, models[i].find("x").dim(0));
        search_.add({probe.kind, std::move(models[i]), std::nullopt, to_floats(out)});
      }
    }
  }

  // Each round of probes is aimed with what the rounds before it found.
  bool probe() {
    ask(sum_probes(layer_));
    ask(tie_probes(layer_));
    ask({activation_probe(layer_)});
    search_.sweep();
    ask({aimed_activation_probe(layer_, search_.best())});
    search_.sweep();
    ask(gemm1_probes(layer_, search_.best()));
    ask(gemm2_probes(layer_, search_.best()));
    search_.sweep();
    if (search_.best().gemm1.narrow_splits) ask(gemm1_probes(layer_, search_.best()));
    if (search_.best().gemm2.narrow_splits) ask(gemm2_probes(layer_, search_.best()));
    ask({dense_probe(layer_, layer_.random("dense"), 8)});
    ask(table_probes(layer_));
    const Profile& best = search_.best();
    if (layer_.scheme().activations.scaled() || best.gemm1_quant || best.route_quant)
      ask(floor_probes(layer_));
    if (!search_.fits(best)) search_.sweep();
    ask(edge_probes(layer_, best));
    // Another act_math has other edges.
    std::set<ActivationMath> aimed;
    while (aimed.insert(best.act_math).second) {
      ask(activation_edge_probes(layer_, best));
      if (!search_.settle()) return false;
    }
    return true;
  }

  // Returns the outputs compared.
  int64_t ask_generated(ProbeKind kind, const Case& test, int64_t most_tokens) {
    const std::vector<int64_t> tokens = spread_tokens(whole_.tokens, most_tokens);
    const Tensor out = call(test).gather(tokens);
    search_.add({kind, test.problem, tokens, to_floats(out)});
    return out.size();
  }

  // Weights are made once, and only for so many experts. Small batches come several times.
  int64_t ask_generated(ProbeKind kind, CaseLine line, int64_t tokens) {
    const std::shared_ptr<const ExpertStore> store = generate(line).problem.experts;
    std::vector<TensorMap> experts;
    for (int64_t i = 0; i < std::min<int64_t>(line.experts, 4); ++i) experts.push_back(store->expert(i));
    int64_t outputs = 0;
    for (; line.token_seed * line.tokens < tokens; ++line.token_seed) {
      Case test = generate(line);
      test.problem.experts = repeated_experts(experts, line.experts);
      test.weights_id += " repeated";
      outputs += ask_generated(kind, test, tokens);
    }
    return outputs;
  }

  // On data that the search has not seen. After a miss it may learn from that data, and must then pass anew.
  bool confirm() {
    const bool full_size =
        whole_ != layer_.line() && estimate_cost(whole_).weight_bytes <= kMostFullSizeBytes;
    for (int64_t attempt = 0; attempt < kMostConfirmations; ++attempt) {
      const auto fresh = [&](CaseLine line, Data data) {
        line.data = data;
        line.seed = layer_.random("confirmation")[attempt].below(static_cast<int64_t>(data), 1 << 30);
        return line;
      };
      result_.confirmed_outputs = 0;
      for (const Data data : kConfirmationData) {
        if (data == Data::Ties && !whole_.scheme.activations.scaled()) continue;
        result_.confirmed_outputs +=
            ask_generated(ProbeKind::Confirmation, fresh(layer_.line(), data), kConfirmedTokens);
      }
      if (full_size && search_.fits(search_.best())) {
        result_.confirmed = whole_;
        result_.confirmed_outputs +=
            ask_generated(ProbeKind::FullSize, fresh(whole_, Data::Dense), kFullSizeTokens);
      }
      if (search_.fits(search_.best())) return true;
      if (!search_.settle()) return false;
    }
    return false;
  }

  // A known pipeline's fields say more than an equivalent of them.
  void find_named() {
    const Problem& problem = search_.observations().back().problem;
    for (const NamedProfileInfo& info : named_profiles()) {
      std::optional<Profile> named = named_profile(info.name, problem);
      if (!named || !is_complete(*named, problem)) continue;
      named->name = search_.best().name;
      if (!search_.fits(*named)) continue;
      if (result_.named.empty()) search_.adopt(*named);
      result_.named.push_back(info.name);
    }
  }

  void find_undecided() {
    for (const Choice& choice : search_.choices()) {
      const std::vector<Profile> rivals = search_.rivals(choice);
      // The most plausible one needs the fewest excuses.
      if (result_.named.empty() && !rivals.empty() && search_.fits(rivals.front()))
        search_.adopt(rivals.front());
      Undecided undecided{choice.name};
      for (const Profile& rival : rivals) {
        const std::string change = describe_change(search_.best(), rival);
        if (!change.empty()) undecided.alternatives.push_back(change);
      }
      if (!undecided.alternatives.empty()) result_.undecided.push_back(std::move(undecided));
    }
  }

  void tally() {
    std::map<ProbeKind, ProbeTally> tallies;
    for (size_t i = 0; i < search_.observations().size(); ++i) {
      const Observation& observation = search_.observations()[i];
      ProbeTally& sum = tallies[observation.kind];
      sum.name = kProbeKindNames.name(observation.kind);
      sum.outputs += std::ssize(observation.out);
      sum.differing += search_.misfit(search_.best(), i).differing;
    }
    for (const auto& [kind, sum] : tallies) result_.tallies.push_back(sum);
  }

  bool agrees_on(const std::vector<ProbeKind>& kinds) const {
    return std::ranges::none_of(result_.tallies, [&](const ProbeTally& tally) {
      return tally.differing > 0 && std::ranges::count(kinds, kProbeKindNames.parse(tally.name)) > 0;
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
      if (!agrees_on(kinds)) shown.open.insert(field);
    }
    if (shown.is_open(Field::Gemm1)) shown.gemm1 = {};
    if (shown.is_open(Field::Gemm2)) shown.gemm2 = {};
    if (!agrees_on({Activation})) shown.gemm1_quant.reset();
    if (!agrees_on({Sum})) shown.route_quant.reset();
    const bool complete = is_complete(shown, search_.observations().back().problem);
    if (!complete && shown.open.size() < witnesses.size() && agrees_on({Sum})) result_.shown = shown;
    if (agrees_on({Sum, ActTies})) find_odd_gates();
  }

  const BlackBox& box_;
  const CaseLine whole_;
  const ProbeLayer layer_;
  Search search_;
  Identification result_;
};

}  // namespace

CaseLine shape_to_identify(const CaseLine& line) {
  if (line.op != Op::MoeLayer) refuse("identify needs a moe_layer case, not op={}", kOpNames.name(line.op));
  if (line.tokens == 0) refuse("identify needs at least one token");
  CaseLine shape = parse_case_line("bf16");
  shape.scheme = line.scheme;
  shape.router.top_k = line.top_k();
  shape.experts = std::max(line.experts / line.ep.size, line.top_k());
  shape.hidden = line.hidden;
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
  check_case_line(shape);
  return shape;
}

Identification identify(const BlackBox& box, const CaseLine& line, const IdentifyOptions& options) {
  return Investigation(box, shape_to_identify(line), options).run();
}

}  // namespace moecheck
