// What a run found. Every report renders these types, and docs/results.md describes them as stored.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "reports/outcome.h"

namespace moecheck {

inline constexpr int kResultsFormat = 1;

// Where a tensor is wrong, shrunk to a small grid.
struct ErrorMap {
  int64_t tensor_rows = 0;
  int64_t tensor_cols = 0;
  std::vector<std::string> cells;  // a string for each grid row: '0' for no wrong element, up to '9' for all

  bool operator==(const ErrorMap&) const = default;
};

// Why a case failed. A member is empty where nothing is known.
struct Diagnosis {
  std::string stage;    // the first wrong one
  std::string extent;   // how many of its elements, and where
  std::string example;  // one of them, with both values
  std::string pattern;
  std::string known_fault;
  std::string shrunk_case;
  std::string replay;  // a shell command
  std::optional<ErrorMap> error_map;

  bool operator==(const Diagnosis&) const = default;
};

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

struct Result {
  // Together, its identity.
  std::string case_line;
  std::string backend;
  std::string tactic;
  std::string device;

  std::string op;
  std::string scheme;  // empty for an op that has none
  std::string group;   // of its suite
  int64_t order = 0;   // its place in the whole run, however that was split

  Status status = Status::Skipped;
  std::optional<Verdict> verdict;  // absent when nothing was judged
  std::string message;
  std::string profile;
  std::vector<std::string> declared;  // arithmetic that is legal only because the backend declared it
  std::string output_hash;
  bool deterministic = false;  // as claimed
  int64_t rows = 0;
  int64_t rows_checked = 0;
  int64_t elements_checked = 0;
  std::vector<std::string> checks;
  std::optional<double> bound_width;
  std::vector<std::string> quantizers;  // undeclared, but found to fit
  std::optional<OpenFit> open_fit;      // gone once the whole run is complete

  std::optional<Diagnosis> diagnosis;
  std::optional<Measurement> measurement;

  bool operator==(const Result&) const = default;
};

struct Ceiling {
  double value = 0;  // bytes or operations per second
  std::string source;
  bool lower_bound = false;  // measured with something slower than the device's best, so it is no peak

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

  bool operator==(const BackendRecord&) const = default;
};

struct Run {
  std::string version;  // of moecheck
  std::string kind;     // "check", "bench" or "fuzz"
  std::string command;
  std::string label;    // the user's, such as a commit
  std::string started;  // UTC, as in ISO 8601
  std::string host;
  std::string suite;
  bool ladder = false;  // the suite's groups are rungs, each resting on those before it
  int64_t seed = 0;
  std::vector<std::string> required;  // schemes
  std::string plan;                   // a hash of what was asked for, which the shards of one run share
  int64_t shard = 0;                  // from 0
  int64_t shards = 0;                 // 0: this is the whole run
  bool complete = false;              // false while it is under way, and if it was cut short
  std::vector<std::string> unmet;     // what was asked of the run and not done
  std::vector<BackendRecord> backends;
  std::vector<Device> devices;
  std::vector<Result> results;

  bool operator==(const Run&) const = default;
};

}  // namespace moecheck
