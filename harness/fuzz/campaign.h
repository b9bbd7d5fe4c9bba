// One backend's random cases.
#pragma once

#include "harness/fuzz/explorer.h"
#include "harness/runs/run.h"

namespace moecheck {

// What is drawn depends on what the backend took before. So the cases come in batches that each start from
// nothing, and a shard can run any batch without those before it.
class Campaign {
 public:
  // `most_cases` is for all shards together.
  Campaign(Run& run, BackendUnderTest& tested, const RunRequest& options, int64_t most_cases);

  bool is_done() const { return exhausted_ || next_case_ >= most_cases_; }
  // Judges one draw.
  void advance();

  const std::string& backend_name() const { return tested_.backend->description().name; }
  int64_t taken() const { return taken_; }
  int64_t refused() const { return refused_; }

 private:
  // Each required scheme opens the run with a batch of one case.
  bool is_opening() const { return batch_ < std::ssize(options_.log.required); }
  void start_next_batch();
  bool examine(const CaseLine& line);

  Run& run_;
  BackendUnderTest& tested_;
  const RunRequest& options_;
  int64_t most_cases_;
  // A case's number stands for a run of Result::order, with a place for each tactic of each backend.
  int64_t orders_per_case_ = 0;
  int64_t first_place_ = 0;

  int64_t batch_ = -1;
  int64_t next_case_ = 0;
  int64_t batch_end_ = 0;
  std::optional<Explorer> explorer_;
  int64_t taken_ = 0;
  int64_t refused_ = 0;
  bool exhausted_ = false;
};

}  // namespace moecheck
