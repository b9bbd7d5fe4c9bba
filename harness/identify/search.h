// What the black box answered, and the search for the profile that is nearest to it.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "harness/identify/choices.h"

namespace moecheck {

struct Observation {
  ProbeKind kind = ProbeKind::Dense;
  Problem problem;
  std::optional<std::vector<int64_t>> tokens;  // those that are compared, if not all
  std::vector<float> out;
  std::optional<Routing> routing;  // the backend's own, where the problem gives none
};

struct Misfit {
  int64_t differing = 0;
  int64_t distance = 0;  // each output that differs adds the bits that its error spans
};

// Where the profile's outputs differ from the box's. All do if it cannot run the problem.
std::vector<int64_t> differing_outputs(const Observation& observation, const Profile& profile);

class Search {
 public:
  Search(std::vector<Choice> choices, Profile start)
      : choices_(std::move(choices)), best_(std::move(start)) {}

  const Profile& best() const { return best_; }
  const std::vector<Choice>& choices() const { return choices_; }
  const std::vector<Observation>& observations() const { return observations_; }

  void add(Observation observation) { observations_.push_back(std::move(observation)); }
  Misfit misfit(const Profile& profile, size_t observation);
  bool fits(const Profile& profile);

  // From now on, sweeps leave out each GEMM whose own probes the best profile misses by far.
  void give_up_on_misfit_gemms();
  // One sweep over the choices, each on its own probes.
  void sweep();
  // These three go on until the best profile fits everything or stops improving, and are true if it fits.
  // Sweeps, as above.
  bool settle_quickly();
  // Those, the rare GEMMs, and then sweeps that hold each choice to all the observations.
  bool settle();
  // Each step takes the one change that comes nearest, so that few observations are not explained by many
  // small changes.
  bool descend(Breadth breadth);
  // Tries unnamed units on a GEMM that no named unit fits on its own probes.
  void fit_units();
  // Takes a profile that fits everything as the best.
  void adopt(const Profile& profile) { best_ = profile; }
  // The values of a choice that are nearest to these probes.
  std::vector<Profile> nearest_values(const Choice& choice, const std::vector<ProbeKind>& kinds);
  // The other values of a choice that fit its probes as well. The best must fit everything.
  std::vector<Profile> rivals(const Choice& choice);

 private:
  using Indices = std::vector<size_t>;
  struct Entrant {
    std::vector<Profile> alike;  // the first runs for all
    int64_t distance = 0;
  };

  Indices probes_of(const std::vector<ProbeKind>& kinds) const;
  Indices all_probes(const Choice& choice) const;
  int64_t distance(const Profile& profile, const Indices& probes);
  std::vector<Entrant> race(const Choice& choice, std::vector<Profile> values, const Indices& probes,
                            int64_t slack);
  std::vector<std::string> sampled_bits(ExpertStep gemm, const Indices& probes,
                                        const std::vector<Entrant>& entrants) const;
  void merge_alike(const Choice& choice, const Indices& probes, std::vector<Entrant>& entrants);
  void improve(const Choice& choice, const Indices& probes, int64_t slack, Breadth widest = Breadth::All);
  void try_rare_gemms(const Choice& choice, Breadth breadth);
  bool repeat(const std::function<void()>& pass);

  std::vector<Choice> choices_;
  Profile best_;
  std::vector<Observation> observations_;
  std::map<std::pair<std::string, size_t>, Misfit> known_;
  std::set<std::pair<ExpertStep, size_t>> units_fitted_;           // with the count of that GEMM's probes
  std::map<ExpertStep, std::vector<GemmArithmetic>> rival_gemms_;  // what rivals() found last
};

}  // namespace moecheck
