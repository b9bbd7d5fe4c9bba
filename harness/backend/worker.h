#pragma once

#include <list>
#include <memory>
#include <set>
#include <unordered_map>

#include "harness/backend/connection.h"
#include "harness/backend/frame_file.h"
#include "harness/backend/rank_link.h"
#include "harness/backend/shared_weights.h"

namespace moecheck {

// Weights that the worker has prepared, under a number.
struct PreparedSet {
  int64_t number = 0;
  std::shared_ptr<const SharedWeights> weights;
  Params params;
  std::string tactic;                  // for which it was prepared
  std::set<std::string> warm_tactics;  // those that have had their first call
  bool pinned = false;                 // a graph points into it
};

// A backend's worker, replaced whenever it is lost, and what is loaded in it.
class Worker {
 public:
  Worker(BackendLocation location, BackendOptions options);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  const BackendDescription& description() const { return description_; }
  const Timeouts& timeouts() const { return options_.timeouts; }
  // Null unless it is a rank. Ranks must all make the same requests, so they decide together.
  RankLink* rank_link() const { return options_.rank_link; }
  bool on_any_rank(bool here) const {
    return rank_link() != nullptr ? rank_link()->largest(here ? 1 : 0) > 0 : here;
  }

  // Throws CallFailed unless the reply is Ok. That may cost the worker, and with it every PreparedSet.
  Reply ask(const Request& request, const Descriptor* file, double timeout_seconds);
  // The reply to the command "accept". A worker is asked each question once, as a rule.
  const Params& accept(const Request& request);
  std::shared_ptr<const FrameFile> frame_file(int64_t bytes) { return frame_files_.get(bytes); }
  void discard();
  // As Backend's.
  std::map<std::string, std::string> loaded_code();

  // The set that holds these weights for these parameters, or null.
  PreparedSet* find_set(const std::string& weights_id, const Params& params, const std::string& tactic);
  bool serves(const PreparedSet& set, const Params& params, const std::string& tactic) const;
  PreparedSet* pinned_set();
  PreparedSet* latest_set() { return sets_.empty() ? nullptr : &sets_.front(); }
  PreparedSet& prepare(std::shared_ptr<const SharedWeights> weights, const Params& params,
                       const std::string& tactic);
  // Releases all but the pinned set and the `kept` most recently used others.
  void release_sets(size_t kept);

 private:
  void start(BackendDescription& description);
  Reply exchange(const Request& request, const Descriptor* file, double timeout_seconds);

  BackendLocation location_;
  BackendOptions options_;
  BackendDescription description_;
  std::unique_ptr<Connection> connection_;
  std::list<PreparedSet> sets_;                // the most recently used first
  std::map<std::string, std::string> hashes_;  // of what this worker has loaded
  int64_t last_set_ = 0;
  std::unordered_map<std::string, Params> accepted_;  // the replies, by the encoded request
  FrameFiles frame_files_;
};

// `start` is how the new worker's start ended.
Failure failure_to_restart(const Outcome& start);

Claims read_claims(const Params& fields, const Claims& fallback);

}  // namespace moecheck
