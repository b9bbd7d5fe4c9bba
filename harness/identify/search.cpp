#include "harness/identify/search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "harness/verdicts/compare.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

// While no value fits, only so many of the nearest go on to the next probe.
constexpr size_t kMostEntrants = 16;
// The margin by which a value may fall behind on some probes, where it is held to all of them.
constexpr int64_t kSlack = 24;

std::string profile_key(const Profile& profile) {
  std::string key;
  const Params params = to_params(profile);
  for (const auto& [name, value] : params.entries()) key += name + to_string(value);
  return key;
}

// Empty if the profile cannot run the problem.
std::vector<float> predicted(const Observation& observation, const Profile& profile) {
  try {
    return to_floats(run_layer(observation.problem, profile,
                               {.routing = observation.routing, .tokens = observation.tokens})
                         .at("out"));
  } catch (const InputError&) {
    return {};
  }
}

Misfit measure_misfit(const Observation& observation, const Profile& profile) {
  const int precision = float_format(observation.problem.find("x").dtype()).mantissa_bits;
  const int64_t unrelated = precision + 2;
  const std::vector<float> expected = predicted(observation, profile);
  if (expected.empty()) return {std::ssize(observation.out), std::ssize(observation.out) * (unrelated + 1)};
  Misfit misfit;
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto a = std::bit_cast<uint32_t>(expected[i]);
    const auto b = std::bit_cast<uint32_t>(observation.out[i]);
    if (a == b || same_bits(expected[i], observation.out[i])) continue;
    ++misfit.differing;
    const uint32_t ulps = (std::max(a, b) - std::min(a, b)) >> (23 - precision);
    misfit.distance += std::clamp<int64_t>(std::bit_width(ulps), 1, unrelated);
  }
  return misfit;
}

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// The bits of one token's GEMM before anything rounds them.
std::string stage_bits(const Observation& observation, int64_t token, Profile profile, ExpertStep gemm) {
  const std::string stage = gemm == ExpertStep::First ? "gemm1" : "weighted";
  profile.round.erase(gemm == ExpertStep::First ? RoundingPoint::Gemm1 : RoundingPoint::Gemm2);
  profile.round.erase(RoundingPoint::Weighted);
  const LayerOptions options{.routing = observation.routing, .tokens = std::vector{token}, .stages = {stage}};
  try {
    return std::string(as_text(run_layer(observation.problem, profile, options).at(stage).bytes()));
  } catch (const InputError&) {
    return {};
  }
}

int64_t first_differing_token(const Observation& observation, const Profile& profile) {
  const int64_t rows =
      observation.tokens ? std::ssize(*observation.tokens) : observation.problem.find("x").dim(0);
  const int64_t row = differing_outputs(observation, profile).front() / (std::ssize(observation.out) / rows);
  return observation.tokens ? (*observation.tokens)[row] : row;
}

}  // namespace

std::vector<int64_t> differing_outputs(const Observation& observation, const Profile& profile) {
  const std::vector<float> expected = predicted(observation, profile);
  std::vector<int64_t> differing;
  for (int64_t i = 0; i < std::ssize(observation.out); ++i) {
    if (expected.empty() || !same_bits(expected[i], observation.out[i])) differing.push_back(i);
  }
  return differing;
}

Misfit Search::misfit(const Profile& profile, size_t observation) {
  const auto [entry, fresh] = known_.try_emplace({profile_key(profile), observation});
  if (fresh) entry->second = measure_misfit(observations_[observation], profile);
  return entry->second;
}

bool Search::fits(const Profile& profile) {
  // The latest are the likeliest to differ.
  for (size_t i = observations_.size(); i > 0; --i) {
    if (misfit(profile, i - 1).differing > 0) return false;
  }
  return true;
}

Search::Indices Search::probes_of(const std::vector<ProbeKind>& kinds) const {
  Indices probes;
  for (const ProbeKind kind : kinds) {
    for (size_t i = 0; i < observations_.size(); ++i) {
      if (observations_[i].kind == kind) probes.push_back(i);
    }
  }
  return probes;
}

// The choice's own come first.
Search::Indices Search::all_probes(const Choice& choice) const {
  Indices probes = probes_of(choice.probes);
  for (size_t i = 0; i < observations_.size(); ++i) {
    if (std::ranges::count(choice.probes, observations_[i].kind) == 0) probes.push_back(i);
  }
  return probes;
}

int64_t Search::distance(const Profile& profile, const Indices& probes) {
  int64_t total = 0;
  for (const size_t probe : probes) total += misfit(profile, probe).distance;
  return total;
}

// Returns, for each entrant, a few of the GEMM's bare results on each probe.
std::vector<std::string> Search::sampled_bits(ExpertStep gemm, const Indices& probes,
                                              const std::vector<Entrant>& entrants) const {
  std::vector<std::string> bits(entrants.size());
  for (const size_t probe : probes) {
    ExpertSteps steps(observations_[probe].problem);
    std::vector<float> input = steps.x();
    if (gemm == ExpertStep::Second) {
      input = steps.run(ExpertStep::First, best_, input, StepResult::Rounded);
      input = steps.run(ExpertStep::Activation, best_, input, StepResult::Bare);
    }
    steps.keep_few_columns();
    parallel_for(std::ssize(entrants), [&](int64_t i) {
      try {
        const std::vector<float> values = steps.run(gemm, entrants[i].alike.front(), input, StepResult::Bare);
        bits[i] += as_text(std::as_bytes(std::span(values)));
      } catch (const InputError&) {
        bits[i] += "refused";
      }
    });
  }
  return bits;
}

// Many GEMM arithmetics agree in every fp32 bit on these operands, and one can run for all of them.
void Search::merge_alike(const Choice& choice, const Indices& probes, std::vector<Entrant>& entrants) {
  const ExpertStep gemm = choice.gemm.value();
  const Indices samples =
      probes_of({choice.probes.front(), ProbeKind::Dense, ProbeKind::Hard, ProbeKind::FullSize});
  std::vector<std::string> bits = sampled_bits(gemm, samples, entrants);
  const auto missed =
      std::ranges::find_if(probes, [&](size_t probe) { return misfit(best_, probe).differing > 0; });
  const int64_t token = missed == probes.end() ? 0 : first_differing_token(observations_[*missed], best_);
  parallel_for(std::ssize(entrants), [&](int64_t i) {
    const Profile& profile = entrants[i].alike.front();
    if (missed != probes.end()) bits[i] += stage_bits(observations_[*missed], token, profile, gemm);
    for (const EpilogueStep step : profile.epilogue) bits[i] += kEpilogueStepNames.name(step);
  });
  std::map<std::string, size_t> places;
  std::vector<Entrant> merged;
  for (size_t i = 0; i < entrants.size(); ++i) {
    const auto [place, fresh] = places.try_emplace(std::move(bits[i]), merged.size());
    if (fresh) merged.push_back({{}, entrants[i].distance});
    merged[place->second].alike.push_back(entrants[i].alike.front());
  }
  entrants = std::move(merged);
}

// Runs the values of a choice through the probes, dropping those that fall behind. The nearest come first.
std::vector<Search::Entrant> Search::race(const Choice& choice, std::vector<Profile> values,
                                          const Indices& probes, int64_t slack) {
  std::vector<Entrant> entrants;
  if (values.empty()) return entrants;
  entrants.reserve(values.size());
  for (Profile& profile : values) entrants.push_back({{std::move(profile)}});
  for (const size_t probe : probes) {
    if (choice.gemm && probes.size() > 1 && probe == probes[1]) merge_alike(choice, probes, entrants);
    parallel_for(std::ssize(entrants), [&](int64_t i) {
      const Profile& profile = entrants[i].alike.front();
      const auto entry = known_.find({profile_key(profile), probe});
      entrants[i].distance +=
          (entry != known_.end() ? entry->second : measure_misfit(observations_[probe], profile)).distance;
    });
    const int64_t least = std::ranges::min_element(entrants, {}, &Entrant::distance)->distance;
    int64_t limit = least + least / 2 + slack;
    if (entrants.size() > kMostEntrants) {
      std::vector<int64_t> distances(entrants.size());
      std::ranges::transform(entrants, distances.begin(), &Entrant::distance);
      std::ranges::sort(distances);
      limit = std::min(limit, distances[kMostEntrants - 1]);
    }
    std::erase_if(entrants, [limit](const Entrant& entrant) { return entrant.distance > limit; });
  }
  std::ranges::stable_sort(entrants, {}, &Entrant::distance);
  return entrants;
}

void Search::improve(const Choice& choice, const Indices& probes, int64_t slack, Breadth widest) {
  size_t tried = 1;
  for (const Breadth breadth : {Breadth::Common, Breadth::All}) {
    const int64_t before = distance(best_, probes);
    if (before == 0 || breadth > widest) return;
    std::vector<Profile> values = choice.values(best_, breadth);
    if (values.empty() || values.size() == std::exchange(tried, values.size())) continue;
    const Entrant winner = race(choice, std::move(values), probes, slack).front();
    if (winner.distance < before) best_ = winner.alike.front();
  }
}

// A last resort, since there are so many.
void Search::try_rare_gemms(const Choice& choice, Breadth breadth) {
  const Indices probes = breadth == Breadth::AnyUnit
                             ? probes_of({choice.probes.front()})
                             : probes_of({choice.probes.front(), ProbeKind::FullSize});
  const int64_t before = distance(best_, probes);
  if (before == 0) return;
  const std::vector<Entrant> entrants = race(choice, choice.values(best_, breadth), probes, 0);
  // Among so many, one comes a little nearer by chance.
  const int64_t factor = breadth == Breadth::AnyUnit ? 2 : 1;
  if (!entrants.empty() && factor * entrants.front().distance < before)
    best_ = entrants.front().alike.front();
}

void Search::fit_units() {
  for (const Choice& choice : choices_) {
    if (!choice.gemm ||
        !units_fitted_.emplace(*choice.gemm, probes_of({choice.probes.front()}).size()).second)
      continue;
    improve(choice, probes_of({choice.probes.front()}), 0, Breadth::Common);
    try_rare_gemms(choice, Breadth::AnyUnit);
  }
}

void Search::give_up_on_misfit_gemms() {
  std::erase_if(choices_, [&](const Choice& choice) {
    const Indices probes = probes_of({choice.probes.front()});
    int64_t outputs = 0;
    for (const size_t probe : probes) outputs += std::ssize(observations_[probe].out);
    // Another choice's last bit moves a few outputs, and another arithmetic a good part of them.
    return choice.gemm && 10 * distance(best_, probes) > outputs;
  });
}

void Search::sweep() {
  for (const Choice& choice : choices_) {
    // Its other probes also rest on choices that are settled later.
    if (!probes_of({choice.probes.front()}).empty()) improve(choice, probes_of(choice.probes), 0);
  }
}

bool Search::repeat(const std::function<void()>& pass) {
  constexpr int kMostPasses = 4;
  for (int count = 0; count < kMostPasses && !fits(best_); ++count) {
    const Profile before = best_;
    pass();
    if (best_ == before) break;
  }
  return fits(best_);
}

bool Search::settle_quickly() {
  return repeat([this] { sweep(); });
}

bool Search::descend(Breadth breadth) {
  Indices probes(observations_.size());
  std::iota(probes.rbegin(), probes.rend(), 0);
  return repeat([&] {
    Entrant nearest{{best_}, distance(best_, probes)};
    for (auto choice = choices_.begin(); choice != choices_.end() && nearest.distance > 0; ++choice) {
      const std::vector<Entrant> entrants = race(*choice, choice->values(best_, breadth), probes, kSlack);
      if (!entrants.empty() && entrants.front().distance < nearest.distance) nearest = entrants.front();
    }
    best_ = nearest.alike.front();
  });
}

bool Search::settle() {
  if (settle_quickly()) return true;
  for (const Choice& choice : choices_) {
    if (choice.gemm) try_rare_gemms(choice, Breadth::AnySplit);
  }
  return repeat([this] {
    for (const Choice& choice : choices_) improve(choice, all_probes(choice), kSlack);
  });
}

std::vector<Profile> Search::nearest_values(const Choice& choice, const std::vector<ProbeKind>& kinds) {
  const std::vector<Entrant> entrants =
      race(choice, choice.values(best_, Breadth::Common), probes_of(kinds), 0);
  std::vector<Profile> nearest;
  for (const Entrant& entrant : entrants) {
    if (entrant.distance == entrants.front().distance) nearest.push_back(entrant.alike.front());
  }
  return nearest;
}

std::vector<Profile> Search::rivals(const Choice& choice) {
  std::vector<ProbeKind> kinds = choice.probes;
  if (choice.gemm) kinds.push_back(ProbeKind::FullSize);
  std::vector<Profile> values = choice.values(best_, choice.gemm ? Breadth::All : Breadth::Common);
  const auto member = choice.gemm == ExpertStep::First ? &Profile::gemm1 : &Profile::gemm2;
  // Of the thousands of GEMMs, those that lost once are not run again.
  if (choice.gemm && rival_gemms_.contains(*choice.gemm)) {
    const std::vector<GemmArithmetic>& left = rival_gemms_[*choice.gemm];
    std::erase_if(values, [&](const Profile& value) { return std::ranges::count(left, value.*member) == 0; });
  }
  std::vector<Profile> found;
  for (const Entrant& entrant : race(choice, std::move(values), probes_of(kinds), 0)) {
    if (entrant.distance == 0) found.insert(found.end(), entrant.alike.begin(), entrant.alike.end());
  }
  if (!choice.gemm) return found;
  std::vector<GemmArithmetic>& left = rival_gemms_[*choice.gemm] = {};
  for (const Profile& profile : found) left.push_back(profile.*member);
  if (found.empty()) rival_gemms_.erase(*choice.gemm);
  return found;
}

}  // namespace moecheck
