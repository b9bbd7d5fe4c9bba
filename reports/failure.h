// Why a case failed, as a value. The gate, known failures and the shrinker compare these members, and
// failure_text.h alone turns them into sentences.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reports/culprit.h"
#include "reports/failure_causes.h"

namespace moecheck {

enum class FailureKind : uint8_t {
  // These have the status `fail`,
  WrongValues,
  ChangedBits,
  MixedQuantizers,
  BadProfile,
  MalformedOutput,
  UnwrittenOutput,
  StrayWrite,
  ChangedInput,
  TooFast,
  // these `crash`,
  Error,
  Died,
  BrokenWorker,
  // and this one `timeout`.
  Hang,
};
constexpr auto stored_names(FailureKind /*any*/) {
  return name_list("wrong-values", "changed-bits", "mixed-quantizers", "bad-profile", "malformed-output",
                   "unwritten-output", "stray-write", "changed-input", "too-fast", "error", "died",
                   "broken-worker", "hang");
}

constexpr Status status_of(FailureKind kind) {
  if (kind == FailureKind::Hang) return Status::Timeout;
  return kind >= FailureKind::Error ? Status::Crash : Status::Fail;
}

// Which of a case's calls it was.
enum class CallKind : uint8_t {
  First,
  WithStages,
  Timed,
  PastCapacity,
  AtCapacity,
  Repeated,
  RowsNotFinite,
  RowsOutsideSample,
  TokensReversed,
  OtherBatch,
  AfterLarger,
  Capture,
  Replay,
  ReplayOtherInputs,
  ReplayAfterLarger,
  ReplayAfterReload,
  GraphRelease,
  ExpertsReversed,
  AfterOtherWeights,
  NanRows,
  NanExperts,
  OnShard,
  WholeLayer,
  SideStream,
  AfterRewrite,
  Soaked,
};
constexpr auto stored_names(CallKind /*any*/) {
  return name_list("first", "with-stages", "timed", "past-capacity", "at-capacity", "repeated",
                   "rows-not-finite", "rows-outside-sample", "tokens-reversed", "other-batch", "after-larger",
                   "capture", "replay", "replay-other-inputs", "replay-after-larger", "replay-after-reload",
                   "graph-release", "experts-reversed", "after-other-weights", "nan-rows", "nan-experts",
                   "on-shard", "whole-layer", "side-stream", "after-rewrite", "soaked");
}

struct Occasion {
  CallKind call = CallKind::First;
  int64_t count = 0;  // of the batch's tokens, or of the shards
  int64_t shard = 0;

  bool operator==(const Occasion&) const = default;
};

// The injected fault that reproduces the outputs.
struct KnownFault {
  std::string name;
  std::string description;

  bool operator==(const KnownFault&) const = default;
};

// Of a failure that comes and goes.
struct Recurrence {
  int64_t wrong = 0;
  int64_t calls = 0;

  bool operator==(const Recurrence&) const = default;
};

// What a replay did in a new worker.
enum class ReplayTrial : uint8_t { NotTried, Failed, Passed };
constexpr auto stored_names(ReplayTrial /*any*/) { return name_list("not-tried", "failed", "passed"); }

// A command for a shell. A kept case file, which moves with its run, is its last word.
struct Replay {
  std::string command;
  std::string file;
  ReplayTrial trial = ReplayTrial::NotTried;
  std::string of_shrunk;  // a whole command, for the shrunk case

  bool operator==(const Replay&) const = default;
};

struct FailureWords {
  std::string message;
  std::string extent;
  std::string example;
  std::string pattern;
  std::string known_fault;

  bool operator==(const FailureWords&) const = default;
};

struct Failure {
  FailureKind kind = FailureKind::WrongValues;
  cause::Any cause;
  Verdict verdict = Verdict::Property;  // means nothing for a crash or a hang
  std::string property;                 // that does not hold
  Occasion occasion;
  std::optional<int64_t> rank;

  std::string stage;   // the first wrong one
  std::string tensor;  // that was damaged, or is missing
  std::optional<ErrorPlace> place;
  ErrorSize size;
  std::vector<ErrorPattern> patterns;

  // What the backend or the system said. The first is one line, such as an exception or a signal's name.
  std::string error;
  std::string output;
  bool after_restart = false;  // it happened while a lost worker was replaced

  std::optional<WrongElement> example;
  std::optional<ErrorMap> error_map;
  std::optional<KnownFault> known_fault;
  bool fault_is_chance = false;  // that fault does not explain the failures that go with this one
  Culprit culprit = Culprit::Unknown;
  std::optional<Recurrence> recurrence;
  int64_t group = 0;  // its number among the run's, from 1
  std::string shrunk_case;
  Replay replay;

  // Of a failure that was read from a file, which stores these in place of `cause` and `example`.
  std::optional<FailureWords> stored_words;

  Status status() const { return status_of(kind); }
  bool operator==(const Failure&) const = default;
};

// `text` is the backend's own. Its first line becomes the error.
Failure quoting(FailureKind kind, const std::string& text);
Failure broken_worker(cause::BrokenWorker::Trouble trouble, const std::string& text,
                      std::string request = "");
Failure death(cause::ProcessEnding ending, std::string request);
// Takes its kind and tensor from the first.
Failure damage(std::vector<cause::DamagedBuffer> buffers);

// Whether results were wrong or missing, as opposed to memory, a process or a claim about arithmetic.
constexpr bool is_about_values(FailureKind kind) {
  return kind == FailureKind::WrongValues || kind == FailureKind::ChangedBits ||
         kind == FailureKind::UnwrittenOutput;
}

// With '*' for each address, which differs from run to run.
std::string without_addresses(const std::string& error);
// Whether two cases, of any sizes, went wrong in the same way.
bool is_same_kind(const Failure& a, const Failure& b);

}  // namespace moecheck
