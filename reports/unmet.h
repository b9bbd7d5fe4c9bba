// What was asked of a run and not done.
#pragma once

#include <cstdint>
#include <string>

#include "reports/stored_names.h"

namespace moecheck {

// What `subject` holds is named beside each kind.
enum class UnmetKind : uint8_t {
  NotStarted,
  NeverChecked,        // what the command line named, as "--scheme int8"
  RequiredRefused,     // the scheme
  RequiredNotProved,   // the scheme
  RequiredChecksLost,  // the scheme
  MixedQuantizers,     // the scheme
  GaveUp,              // the part of the run that was given up, if not all of it
  CodeChanged,         // the file
  ShardIncomplete,     // the shard
  ShardDiffers,        // the shard
  ShardsMissing,       // the shards
  ShardsOverlap,
  BrokeOnProbe,
  NotCertified,  // the table
};
constexpr auto stored_names(UnmetKind /*any*/) {
  return name_list("not-started", "never-checked", "required-refused", "required-not-proved",
                   "required-checks-lost", "mixed-quantizers", "gave-up", "code-changed", "shard-incomplete",
                   "shard-differs", "shards-missing", "shards-overlap", "broke-on-probe", "not-certified");
}

struct Unmet {
  UnmetKind kind = UnmetKind::NotStarted;
  std::string backend;
  std::string subject;
  int64_t count = 0;
  std::string detail;

  bool operator==(const Unmet&) const = default;
};

std::string unmet_text(const Unmet& unmet);

}  // namespace moecheck
