// What `check` finds out about a backend's arithmetic by itself.
//
// A few probes sketch the kernel, and the rows that the sketch misses decide its last bits. Small layers
// share one sketch for each scheme and range of batch sizes. A large layer gets its own, and if that does not
// fit it is probed at full size, since kernels split only deep sums.
//
// It looks only at a case that the declared profile has not failed, and only makes the evidence stronger. So
// it can neither fail a legal kernel nor excuse another.
#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include "harness/check/examiner.h"
#include "harness/identify/identify.h"

namespace moecheck {

class ProfileInference {
 public:
  // Replaces a bounded verdict by a bit-exact one, or by a narrower bound. `test` has its weights at hand.
  // What it gives depends on the case alone, not on those before it, so that shards and resumed runs agree.
  void strengthen(Backend& backend, const Case& test, const ProfileChoice& profiles,
                  Examination& examination);
  // Does as strengthen() without calling the backend, which may be in use meanwhile, so any thread may do
  // this. Returns false, and changes nothing, if it would take a probe that strengthen() has not sent yet.
  bool strengthen_if_probed(Backend& backend, const BackendDescription& description, const Case& test,
                            const ProfileChoice& profiles, Examination& examination);

 private:
  struct Sketch {
    std::optional<Identification> found;
    std::string problem;  // why there is none
    bool refused = false;
    bool broke = false;
  };
  struct Subject {
    Backend& backend;
    const BackendDescription& description;
    const std::string& tactic;
    const ProfileChoice& profiles;
    bool may_probe;
  };

  class Retrial;

  void strengthen(const Subject& subject, const Case& test, Examination& examination);

  // Both try probes until a profile gives the case's bits, and then return null. Otherwise they return the
  // sketch to narrow the bound by.
  const Sketch* fit_small_layer(const Subject& subject, const CaseLine& outline, Retrial& retrial);
  const Sketch* fit_large_layer(const Subject& subject, const CaseLine& outline, Retrial& retrial);
  const Sketch& sketch(const Subject& subject, const CaseLine& shape, bool full_size);
  static Sketch probe(const Subject& subject, const CaseLine& shape, bool full_size);

  std::mutex mutex_;  // for the maps; their entries never change
  std::map<std::tuple<const Backend*, std::string, std::string, bool>, Sketch>
      sketches_;                                                         // by the arguments of sketch()
  std::map<std::pair<const Backend*, std::string>, Sketch> breakdowns_;  // after which no probe is sent
};

}  // namespace moecheck
