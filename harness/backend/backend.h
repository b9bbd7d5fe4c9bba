// A backend under test, as the harness calls it. docs/backends.md describes what is checked and how.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cases/case.h"
#include "harness/backend/locate.h"
#include "harness/backend/sampler.h"
#include "harness/backend/weight_cache.h"
#include "reports/outcome.h"

namespace moecheck {

class RankLink;

// In seconds.
struct Timeouts {
  double call = 60;
  double first_call = 300;  // with each set of weights and each tactic, when kernels may be compiled
  double setup = 600;       // starting, importing, preparing weights, measuring ceilings

  double compile = 3600;  // in one request, for what a backend announces as compilation

  // For --timeout: the others in proportion, but always with time to start.
  static Timeouts for_call(double seconds);
};

struct BackendOptions {
  Timeouts timeouts;
  int device_index = 0;
  bool echo_output = false;              // copy what the backend prints to stderr
  bool reuses_buffers = true;            // else each call of a plug-in gets new device memory
  std::vector<std::string> environment;  // "NAME=value", added to the worker's
  int64_t ranks = 0;                     // of a collective backend, each with a worker; 0: a single worker
  RankLink* rank_link = nullptr;         // set for one of those ranks
};

struct Claims {
  bool deterministic = false;
  bool batch_invariant = false;
  bool in_place = false;  // may overwrite x
};

struct DeviceDescription {
  std::string name;
  std::string arch;
  std::string driver;
  std::string pci_id;
  int64_t compute_units = 0;  // 0 where not told
  int64_t memory_bytes = 0;
  bool host = true;  // computes in host memory
  bool events = false;
  bool graphs = false;
  bool streams = false;  // work can be queued on another than the default one
};

// Of the layers that a backend takes. Sizes are those of one rank.
struct Limits {
  std::map<std::string, int64_t> largest;  // by the names in kLimitedSizes
  bool repeated_slots = true;              // a token may name an expert twice
  bool empty_slots = true;                 // a slot may name none
};
inline constexpr auto kLimitedSizes =
    std::to_array<const char*>({"tokens", "experts", "top_k", "hidden", "intermediate"});

enum class Availability : uint8_t {
  Ready,
  NoDevice,  // it loads, but this machine lacks its device or its library
  Broken,
};

struct BackendDescription {
  std::string spec;  // as --backend takes it
  std::string name;  // its own; `spec` if it did not get as far as saying
  std::string version;
  std::vector<std::string> tactics{"default"};  // never empty; the default first
  bool tactics_by_case =
      false;  // `tactics` holds only "default", and Backend::tactics_for() gives the others
  bool prepares_by_tactic = false;  // no two tactics share prepared weights
  bool has_tuning_tables = false;
  Claims claims;
  bool collective = false;            // it can run under --ranks
  std::vector<std::string> features;  // see features_of()
  std::string layout = "canonical";
  int64_t hidden_multiple = 1;
  int64_t intermediate_multiple = 1;
  Limits limits;

  Availability availability = Availability::Broken;
  std::string problem;       // why it is not Ready
  DeviceDescription device;  // when it is
};

inline bool has_tactics(const BackendDescription& backend) {
  return backend.tactics_by_case || backend.tactics.size() > 1;
}

// How a request ended. One that is ok() completed and broke no memory check: judging values is the caller's
// job.
struct Completion {
  // Never a pass. Skipped is a case that does not fit in memory, or a backend that is not Ready.
  std::optional<Outcome> setback;
  bool returned_error = false;  // the failure is an error status or an exception, with the device unharmed

  bool ok() const { return !setback; }
  bool is(Status status) const { return setback && setback->status() == status; }
  const Failure* failure() const { return setback ? setback->failure() : nullptr; }
  std::string message() const { return setback ? setback->message() : ""; }
};

// A Python function may still turn out to be Unsupported when it runs.
struct Acceptance : Completion {
  std::vector<std::string> stages;  // among stage_types(); all of them for a function that declares none
  Claims claims;                    // for this case and tactic
  Params profile;                   // the fields that it vouches for; "name" may name a whole profile
};

struct OfferedTactics : Completion {
  std::vector<std::string> names;  // the default first; never empty if it is ok()
};

// A row of a library's tuning table, with case lines on which the tactic uses it.
struct TunedRow {
  std::string table;
  std::string row;
  std::string tactic;
  std::vector<std::string> cases;
};

struct TuningTables : Completion {
  std::vector<TunedRow> rows;
};

struct RunOptions {
  std::vector<std::string> stages;  // wanted besides the results; from Acceptance::stages
  uint8_t poison = 0xFF;            // fills outputs and workspace; the default is NaN in every float type
  bool check_weights = false;       // reads all weights back, which is slow for a large layer
  bool keep_weights = false;        // leaves the previous case's weights prepared, to alternate between two
  bool rewrite_weights = false;     // over the previous case's, which have the same shapes
  bool side_stream = false;         // while the default stream is held up

  bool operator==(const RunOptions&) const = default;
};

struct RunResult : Completion {
  // The results and the wanted stages, less any stage that a Python function did not return. They are also
  // there after a broken memory check.
  TensorMap outputs;
  std::vector<std::string> checks;  // the memory checks that applied
  std::string implementation;       // these two as the backend tells them, if it does
  std::string config;
};

// How many calls of a layer compare with one whose `out` is known.
struct Drift {
  // For each call, row_distance() of its farthest row: 0 for the same bits.
  std::vector<double> distances;
  Tensor farthest;  // `out` of the call that has the largest

  double largest() const { return distances.empty() ? 0 : std::ranges::max(distances); }
};

struct Repeats : Completion {
  Drift drift;
  double seconds = 0;
};

struct TimingOptions {
  SamplingOptions sampling;
  bool cold_cache = true;
  bool graph = true;
  Tensor expected_out;  // if given, every sample is compared with it, but for its first and last row
};

// Its outputs are those of the last timed call, before which they were poisoned. Only that call gets the
// case's own first row of input: each earlier one gets another, so that no result can be reused.
struct Timing : RunResult {
  Drift drift;
  std::vector<double> samples_us;
  std::vector<std::pair<std::string, double>> stages_us;  // medians, in the order of the backend's marks
  bool device_events = false;                             // else the host's clock around a synchronized call
  bool graph = false;
  bool cold_cache = false;
  std::string note;      // why something asked for was not done
  double clock_mhz = 0;  // the lowest seen; 0 where the device does not tell
  double memory_clock_mhz = 0;
  bool throttled = false;
};

// "bandwidth" and "peak.TYPE", each with its "KEY.source", as measure_ceilings gives them.
struct Ceilings : Completion {
  Params values;
};

// Nothing that the backend does makes a member throw: after a crash, hang or device error the next request
// starts a new worker. A malformed case throws InputError. An empty tactic means the default. Use a Backend
// from one thread at a time.
class Backend {
 public:
  Backend() = default;
  virtual ~Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  // Its device changes if a call turns out to use an accelerator that the backend did not declare.
  virtual const BackendDescription& description() const = 0;

  // It reads only the shapes of the case's tensors.
  virtual OfferedTactics tactics_for(const Case& /*test*/) { return {.names = description().tactics}; }
  // Those for its device.
  virtual TuningTables tuning_tables() { return {}; }

  // Makes no expert's weights. The members below ask it first, so a refused case never runs.
  virtual Acceptance accept(const Case& test, const std::string& tactic) = 0;
  virtual RunResult run(const Case& test, const std::string& tactic, const RunOptions& options) = 0;
  virtual Timing time(const Case& test, const std::string& tactic, const TimingOptions& options) = 0;
  // Calls a layer so many times, every other one while the device is busy with other work.
  virtual Repeats repeat(const Case& test, const std::string& tactic, const Tensor& expected_out,
                         int64_t calls) = 0;
  virtual Ceilings ceilings() = 0;
  // The next request meets a new worker, which remembers no call.
  virtual void restart() = 0;
  // A hash of each file or package that the running worker has loaded, by path. Starts no worker.
  virtual std::map<std::string, std::string> loaded_code() = 0;

  // Records the call as a graph, in place of any earlier one. Its buffers and weights stay, whatever else is
  // run, until release_graph(). Unsupported if the device has no graphs or the call cannot be captured.
  virtual Completion capture(const Case& test, const std::string& tactic, const RunOptions& options) = 0;
  // Launches the graph on the inputs of `test`, which has the captured case's parameters and shapes. If its
  // weights_id differs, its weights are first written over the old ones (Unsupported if they cannot be).
  // Skipped if the graph was lost with its worker.
  virtual RunResult replay(const Case& test) = 0;
  virtual Completion release_graph() = 0;
};

}  // namespace moecheck
