// A rival that fits every probe differs, if at all, in the last bit of some fp32 value. That must flip one
// rounding, and then survive the others: odds that multiply to one in millions. The search takes them singly.
// It finds the step and the data in which a rival's bare values differ, runs only that step until a rounding
// flips, and then repeats that value beside many others until an output shows it.
#include "harness/identify/rival_search.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/identify/expert_steps.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

using StepSet = std::array<bool, kExpertSteps.size()>;
using Floats = std::vector<float>;

// Each is one draw of weights, with the steps that it can say something about.
struct Site {
  HardData kind;
  StepSet steps{true, true, true};
};
constexpr Site kFirstCancels{HardData::FirstCancels, {true, false, false}};
constexpr Site kSecondCancels{HardData::SecondCancels, {false, false, true}};
constexpr std::array kSites{kFirstCancels,         kFirstCancels,         kFirstCancels,
                            kSecondCancels,        kSecondCancels,        kSecondCancels,
                            Site{HardData::Dense}, Site{HardData::Steep}, Site{HardData::Means},
                            Site{HardData::Wide},  Site{HardData::Tiny}};

constexpr int64_t kScoutedTokens = 4;
// A batch's size at each site, counted in values of h. A last bit flips a rounding to bf16 once in 65,536.
constexpr std::array<int64_t, 6> kBatchValues{1 << 12, 1 << 15, 1 << 16, 1 << 16, 1 << 16, 1 << 16};
// The rivals' GEMMs together compute at most so many values.
constexpr int64_t kMostGemmValues = 3'000'000;
constexpr int64_t kMostTriesOfALead = 12;
// A change of h by this share can be brought to the output.
constexpr float kLeastFlip = 0x1p-12F;

constexpr size_t index_of(ExpertStep step) { return static_cast<size_t>(step); }

// The best profile's way through a batch, as far as it is asked for.
class Baseline {
 public:
  Baseline(const ProbeLayer& layer, const Probe& probe, const Profile& best)
      : steps_(layer, probe), best_(best) {}

  const ExpertSteps& steps() const { return steps_; }
  const Floats& input(ExpertStep step) {
    return step == ExpertStep::First ? steps_.x() : result(kExpertSteps[index_of(step) - 1]);
  }
  const Floats& result(ExpertStep step) {
    const Floats* values = &steps_.x();
    for (size_t i = 0; i <= index_of(step); ++i) {
      if (results_[i].empty()) results_[i] = steps_.run(kExpertSteps[i], best_, *values, StepResult::Rounded);
      values = &results_[i];
    }
    return *values;
  }

 private:
  ExpertSteps steps_;
  const Profile& best_;
  std::array<Floats, kExpertSteps.size()> results_;
};

// A rival whose bare values differ from the best's. It stands for all whose values are the same as its own.
struct Lead {
  const Profile* rival = nullptr;
  std::array<StepSet, kSites.size()> differs{};
  uint64_t fingerprint = 0;
  int64_t tries_left = kMostTriesOfALead;
};

bool apart(float a, float b) { return a < b || a > b; }

// Hashes the values that differ, with their places. Returns 0 if none does.
uint64_t hash_differences(const Floats& base, const Floats& other) {
  uint64_t hash = 0;
  for (int64_t i = 0; i < std::ssize(base); ++i) {
    if (apart(base[i], other[i])) hash = Random(hash + std::bit_cast<uint32_t>(other[i])).bits(i);
  }
  return hash;
}

// The places at which values differ by more than their last bits.
std::vector<int64_t> flips(const Floats& base, const Floats& other) {
  std::vector<int64_t> places;
  for (int64_t i = 0; i < std::ssize(base); ++i) {
    if (std::fabs(base[i] - other[i]) > std::fabs(base[i]) * kLeastFlip) places.push_back(i);
  }
  return places;
}

TensorMap with_w13_rows(TensorMap expert, const std::vector<int64_t>& rows) {
  for (auto& [name, tensor] : expert) {
    const bool first = name.starts_with("w13") || name == "b13";
    if (first && tensor.rank() > 0 && tensor.dim(0) == std::ssize(rows)) tensor = tensor.gather(rows);
  }
  return expert;
}

class RivalSearch {
 public:
  RivalSearch(const ProbeLayer& layer, const Profile& best, const Random& random)
      : layer_(layer), best_(best), random_(random) {}

  Probes run(std::span<const Profile> rivals) {
    scout(rivals);
    for (size_t batch = 0; batch < kBatchValues.size(); ++batch) {
      for (size_t site = 0; site < kSites.size(); ++site) pursue(site, batch);
    }
    return std::move(found_);
  }

 private:
  Probe draw(size_t site, int64_t batch, int64_t tokens) const {
    const Random random = random_[static_cast<int64_t>(site)];
    Probe probe = hard_probe(layer_, best_, kSites[site].kind, {random, tokens, batch});
    probe.kind = ProbeKind::Rivals;
    // ExpertSteps puts the router weight on the output only.
    for (ProbeToken& token : probe.tokens) {
      if (layer_.line().weight_on != WeightOn::Output) token.routes.back().weight = 1;
    }
    return probe;
  }

  void scout(std::span<const Profile> rivals) {
    std::vector<Lead> leads;
    for (const Profile& rival : rivals) leads.push_back({&rival});
    for (size_t site = 0; site < kSites.size(); ++site) {
      Baseline base(layer_, draw(site, 0, kScoutedTokens), best_);
      for (const ExpertStep step : kExpertSteps) {
        if (!kSites[site].steps[index_of(step)]) continue;
        const Floats& input = base.input(step);
        const Floats bare = base.steps().run(step, best_, input, StepResult::Bare);
        parallel_for(std::ssize(leads), [&](int64_t i) {
          Lead& lead = leads[i];
          if (same_step(step, best_, *lead.rival)) return;
          const uint64_t hash =
              hash_differences(bare, base.steps().run(step, *lead.rival, input, StepResult::Bare));
          lead.differs[site][index_of(step)] = hash != 0;
          lead.fingerprint += hash;
        });
      }
    }
    for (const Lead& lead : leads) {
      // Roundings can hide one rival's difference and not another's.
      const auto alike = [&](const Lead& other) {
        return other.fingerprint == lead.fingerprint && other.rival->round == lead.rival->round;
      };
      if (lead.fingerprint != 0 && std::ranges::none_of(leads_, alike)) leads_.push_back(lead);
    }
  }

  // The steps in which a lead is still worth following at a site.
  StepSet open_steps(const Lead& lead, size_t site) const {
    if (lead.tries_left == 0) return {};
    StepSet steps = lead.differs[site];
    if (gemm_values_ > kMostGemmValues)
      steps[index_of(ExpertStep::First)] = steps[index_of(ExpertStep::Second)] = false;
    return steps;
  }

  void pursue(size_t site, size_t batch) {
    if (std::ranges::all_of(leads_, [&](const Lead& lead) { return open_steps(lead, site) == StepSet{}; }))
      return;
    const int64_t tokens = ceil_div(kBatchValues[batch], layer_.line().intermediate);
    const Probe probe = draw(site, static_cast<int64_t>(batch), tokens);
    Baseline base(layer_, probe, best_);
    for (Lead& lead : leads_) {
      const auto [first, activation, second] = open_steps(lead, site);
      if (first || activation) pursue_h(probe, base, first, lead);
      if (second && lead.tries_left > 0) pursue_y(probe, base, lead);
    }
  }

  Floats rival_step(Baseline& base, ExpertStep step, const Lead& lead, const Floats& input) {
    Floats values = base.steps().run(step, *lead.rival, input, StepResult::Rounded);
    if (step != ExpertStep::Activation) gemm_values_ += std::ssize(values);
    return values;
  }

  // A few of the flips, so that one batch does not use up a lead's tries.
  static std::vector<int64_t> few_of(std::vector<int64_t> places) {
    if (places.size() > 2) places = {places.front(), places.back()};
    return places;
  }

  void pursue_h(const Probe& probe, Baseline& base, bool own_z, Lead& lead) {
    const Floats& z = base.result(ExpertStep::First);
    const Floats h = rival_step(base, ExpertStep::Activation, lead,
                                own_z ? rival_step(base, ExpertStep::First, lead, base.steps().x()) : z);
    const int64_t width = layer_.line().intermediate;
    const int64_t z_width = layer_.gemm1_width();
    for (const int64_t place : few_of(flips(base.result(ExpertStep::Activation), h))) {
      if (lead.tries_left == 0) return;
      --lead.tries_left;
      const Probe single = with_token(probe, place / width);
      if (keep_if_telling(single, lead)) return;
      for (Probe& louder :
           amplified(single, place % width, std::span(z).subspan(place / width * z_width, z_width))) {
        fit_act_scale(layer_, best_, louder);
        if (keep_if_telling(louder, lead)) return;
      }
    }
  }

  void pursue_y(const Probe& probe, Baseline& base, Lead& lead) {
    const Floats y = rival_step(base, ExpertStep::Second, lead, base.input(ExpertStep::Second));
    for (const int64_t place : few_of(flips(base.result(ExpertStep::Second), y))) {
      if (lead.tries_left == 0) return;
      --lead.tries_left;
      keep_if_telling(with_token(probe, place / layer_.line().hidden), lead);
    }
  }

  // Every row of one half of W13 becomes that of `channel`, and so meets many values of the other factor.
  // GEMM2 copies h.
  Probes amplified(const Probe& probe, int64_t channel, std::span<const float> z) const {
    constexpr int64_t kGroup = 32;
    const int64_t width = layer_.line().intermediate;
    TensorMap expert = layer_.expert(layer_.blank_w13(), transparent_w2(layer_));
    for (const auto& [name, tensor] : probe.experts.front()) {
      if (name.starts_with("w13") || name == "b13") expert[name] = tensor;
    }
    // A quantization of z must keep its scales.
    const auto sets_scale = [&](int64_t row) {
      const auto group =
          z.subspan(row / kGroup * kGroup).first(std::min(kGroup, std::ssize(z) - row / kGroup * kGroup));
      return best_.gemm1_quant &&
             std::ranges::none_of(group, [&](float other) { return std::fabs(other) > std::fabs(z[row]); });
    };
    Probes probes;
    for (const bool swapped : {false, true}) {
      for (int64_t half = 0; half < std::ssize(z); half += width) {
        std::vector<int64_t> rows(z.size());
        for (int64_t row = 0; row < std::ssize(rows); ++row) {
          const int64_t other = swapped ? half + row % width : row;
          rows[row] = sets_scale(row) ? row : row / width * width == half ? half + channel : other;
        }
        probes.emplace_back(probe).experts = {with_w13_rows(expert, rows)};
      }
    }
    return probes;
  }

  // A probe that is kept also settles every other lead that it tells from the best.
  bool keep_if_telling(const Probe& probe, const Lead& lead) {
    const Floats expected = layer_.predict(probe, best_);
    const auto tells = [&](const Lead& of) {
      return hash_differences(expected, layer_.predict(probe, *of.rival)) != 0;
    };
    if (!std::ranges::all_of(expected, [](float value) { return std::isfinite(value); }) || !tells(lead))
      return false;
    for (Lead& other : leads_) {
      if (&other == &lead || (other.tries_left > 0 && tells(other))) other.tries_left = 0;
    }
    found_.push_back(probe);
    return true;
  }

  const ProbeLayer& layer_;
  const Profile& best_;
  const Random random_;
  std::vector<Lead> leads_;
  int64_t gemm_values_ = 0;
  Probes found_;
};

}  // namespace

Probes probes_against_rivals(const ProbeLayer& layer, const Profile& best, std::span<const Profile> rivals,
                             const Random& random) {
  return RivalSearch(layer, best, random).run(rivals);
}

}  // namespace moecheck
