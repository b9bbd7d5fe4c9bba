// What a run found. Every report renders these types, and docs/results.md describes them as stored.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "reports/failure_group.h"
#include "reports/layer_option.h"
#include "reports/outcome.h"
#include "reports/unmet.h"

namespace moecheck {

inline constexpr int kResultsFormat = 1;

// From one of the backend's marks to the next.
struct StageTime {
  std::string stage;
  double median_us = 0;

  bool operator==(const StageTime&) const = default;
};

struct Measurement {
  double median_us = 0;
  std::optional<double> floor_us;  // absent when the device's ceilings are unknown
  double flops = 0;
  double bytes = 0;
  double link_bytes = 0;    // that the busiest rank of a collective call sends or receives
  std::string number_type;  // the peak that the floor rests on
  std::vector<double> samples_us;
  std::string timer;  // "device events" or "host clock"
  bool graph = false;
  bool cold_cache = false;
  double clock_mhz = 0;  // 0: not told
  double memory_clock_mhz = 0;
  bool throttled = false;
  std::vector<StageTime> stages;  // from calls of their own, since the marks take time

  bool operator==(const Measurement&) const = default;
};

// What it takes to hold a pass's quantizers against those of cases that are in other shards, or yet to run.
struct OpenFit {
  bool static_scale = false;
  std::string command;    // that replays cases on this backend, for a shell
  std::string arguments;  // that name this case to it

  bool operator==(const OpenFit&) const = default;
};

// A property that could not be tested, since the backend refused its call or the verdict could not tell.
struct MissedCheck {
  std::string check;
  std::string reason;
  bool refused = false;

  bool operator==(const MissedCheck&) const = default;
};

// What `check` found out about the backend's arithmetic by itself. Profiles are the text of their files.
struct Identified {
  std::string profile;                 // that the verdict rests on; empty if nothing was gained
  std::optional<double> bound_before;  // the width of the bound without it
  std::string nearest;                 // to the probes, where no profile gave the case's bits
  std::string problem;                 // why nothing could be found
  bool broke = false;                  // that problem is a crash, a hang or a stray write

  bool operator==(const Identified&) const = default;
};

// Relative errors of the layer's output, against the checkpoint's weights in exact arithmetic.
struct LoaderEffect {
  double error = 0;          // with what the backend's loader does
  double error_without = 0;  // of the scheme itself

  bool operator==(const LoaderEffect&) const = default;
};

// The same for equal profiles. It is also the stem of its file in a run's folder.
std::string identified_profile_name(const std::string& text);

struct Result {
  // Together, its identity.
  std::string case_line;
  std::string backend;
  std::string tactic;
  std::string device;

  std::string op;
  std::string scheme;  // empty for an op that has none
  std::vector<LayerOption> options;
  std::string group;  // of its suite
  int64_t order = 0;  // its place in the whole run, however that was split

  std::vector<std::string> answers;  // those of StoredRun::named that it is a case of

  Outcome outcome;
  std::string implementation;  // that really ran, where the backend tells
  std::string config;          // its tiles, or its row of a tuning table
  std::string profile;
  std::vector<std::string> declared;  // arithmetic that is legal only because the backend declared it
  std::optional<LoaderEffect> loader;
  std::string output_hash;
  bool deterministic = false;  // as claimed
  int64_t rows = 0;
  std::vector<std::string> checks;
  std::vector<MissedCheck> missed_checks;
  std::vector<std::string> quantizers;  // undeclared, but found to fit
  std::optional<OpenFit> open_fit;      // gone once the whole run is complete

  std::optional<Identified> identified;

  std::optional<Measurement> measurement;

  Status status() const { return outcome.status(); }
  const Failure* failure() const { return outcome.failure(); }
  bool failed() const { return failure() != nullptr; }
  std::string message() const { return outcome.message(); }
  bool operator==(const Result&) const = default;
};

struct Ceiling {
  double value = 0;  // bytes or operations per second
  std::string source;
  bool lower_bound = false;  // measured with something slower than the device's best, so it is no peak
  bool attained = false;     // by a backend under test, which other calls may outdo

  bool operator==(const Ceiling&) const = default;
};

struct Device {
  std::string name;
  std::string arch;
  std::string driver;
  std::string pci_id;  // the device part, as "0x74a1"
  int64_t compute_units = 0;
  int64_t memory_bytes = 0;
  bool accelerator = false;
  std::optional<Ceiling> bandwidth;
  std::optional<Ceiling> link;           // to the other ranks, in one direction
  std::map<std::string, Ceiling> peaks;  // by number type

  bool operator==(const Device&) const = default;
};

struct BackendRecord {
  std::string name;
  std::string version;
  std::string device;
  std::string problem;    // why it did not start
  std::string file_hash;  // of its library or Python file
  std::map<std::string, std::string>
      loaded;  // a hash of each file or package that its worker loaded, by path

  bool operator==(const BackendRecord&) const = default;
};

struct StoredRun {
  std::string version;  // of moecheck
  std::string kind;     // "check", "bench" or "fuzz"
  std::string command;
  std::vector<std::string> request;  // its words, less those that say which shard it is and where it goes
  std::string label;                 // the user's, such as a commit
  std::string started;               // UTC, as in ISO 8601
  std::string host;
  std::string suite;
  bool ladder = false;  // the suite's groups are rungs, each resting on those before it
  int64_t seed = 0;
  std::vector<std::string> required;  // schemes
  std::string plan;                   // a hash of what was asked for, which the shards of one run share
  int64_t shard = 0;                  // from 0
  int64_t shards = 0;                 // 0: this is the whole run
  bool complete = false;              // false while it is under way, and if it was cut short
  bool accepted = false;              // as a baseline
  std::vector<std::string> named;     // what the command line asked for by name, as "--scheme int8"
  std::vector<Unmet> unmet;
  std::vector<BackendRecord> backends;
  std::vector<Device> devices;
  std::vector<Result> results;
  std::vector<FailureGroup> groups;  // numbered from 1; set when the run ends

  bool operator==(const StoredRun&) const = default;
};

}  // namespace moecheck
