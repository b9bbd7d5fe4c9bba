// One case on one backend: ask, run, judge.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "harness/backend/backend.h"
#include "harness/check/profile_choice.h"
#include "harness/properties/properties.h"
#include "harness/verdicts/judgement.h"
#include "reports/result.h"

namespace moecheck {

struct Examination {
  Result result;
  Acceptance acceptance;
  Profile profile;
  std::string arch;   // of the device, as in Submission
  TensorMap outputs;  // empty if the backend gave none
  Judgement judgement;
  bool refused = false;          // in good order, at accept or by a returned error
  bool timed = false;            // which it is only once it has passed
  std::optional<Breach> breach;  // when the first call was right and a later one was not
};

class Examiner {
 public:
  Examiner(std::shared_ptr<WeightCache> weights, ProfileChoice profiles)
      : weights_(std::move(weights)), profiles_(std::move(profiles)) {}

  // Whatever the backend does ends up in the result. Only a malformed case throws.
  Examination examine(Backend& backend, const Case& test, const std::string& tactic,
                      Properties properties = Properties::All);
  // Makes the calls that examine() would if every value were right, and judges none. Returns the status that
  // they have earned even so, which is a pass unless something else went wrong.
  Status rehearse(Backend& backend, const Case& test, const std::string& tactic, Properties properties) const;
  // Judges the outputs that the case itself holds, with no backend. `declared` is as Acceptance::profile.
  Examination examine_recording(const Case& test, const Params& declared = {}, const std::string& arch = "");
  // Judges a later call with the same parameters as `examination` judged its own. `tokens` are as judge()'s.
  Judgement judge_again(const Examination& examination, const Case& test, const TensorMap& outputs,
                        std::optional<std::vector<int64_t>> tokens);

  const ProfileChoice& profiles() const { return profiles_; }

 private:
  bool choose_profile(Examination& examination, const Case& test) const;
  Examination examine_first_call(Backend& backend, const Case& test, const std::string& tactic);
  void run_and_judge(Examination& examination, Backend& backend, const Case& test);
  void add_properties(Examination& examination, Backend& backend, const Case& test, Properties properties);
  Examination examine_refusal(Examination refusal, Backend& backend, const Case& test);
  Judgement judge_outputs(const Case& test, const TensorMap& outputs, const Profile& profile,
                          const std::string& arch);

  // Tactics often give the same bits, which need the reference only once.
  struct LastJudged {
    std::string case_line;
    std::string weights_id;
    TensorMap inputs;
    Profile profile;
    std::string arch;
    TensorMap outputs;
    Judgement judgement;
  };

  std::shared_ptr<WeightCache> weights_;
  ProfileChoice profiles_;
  std::optional<LastJudged> last_judged_;
  bool rehearses_ = false;
};

// A result with its identity filled in, and nothing judged yet.
Result blank_result(const Case& test, const std::string& backend, const std::string& tactic,
                    const std::string& device);
void record_judgement(Result& result, const Judgement& judgement);
// Of the op's results, not of its stages.
std::string output_hash(const Problem& problem, const TensorMap& outputs);

}  // namespace moecheck
