// What the harness and a worker say to each other. backends/python/moecheck/_worker/protocol.py is its twin.
//
// A message is a 4-byte little-endian length and that much JSON, on a Unix stream socket. A request may bring
// one memory file (SCM_RIGHTS) that holds its tensors, and gets one reply. Both ends come from one build, so
// the protocol is private and has no version. Ahead of its reply, a worker may send any number with the
// status "compiling": with "what" while it compiles, and without once it no longer does.
//
//   describe                 -> the backend's description
//   open {device_index, reuse_buffers}
//                            -> its device, with "host", "events", "graphs" and "streams"
//   tactics                  as accept, to a backend that describes "tactics_by_case" -> "tactics"
//   tuned_rows               -> "rows", and for each N below that "N.table", "N.row", "N.tactic", "N.cases"
//   accept {tactic}          -> "stages" ("*" for any), claims, "profile.FIELD"
//   prepare, reload {set}    loads the file's weights as a numbered set, or over that set's old ones
//                            A later request that names the set has no `params`: those of prepare hold
//   release {set}
//   run {set, tactic, stages, poison, check_weights, side_stream, brief_hold_up, keep_file}
//                            copies the file's inputs and all its guards to the device, poisons outputs and
//                            workspace, runs, and copies everything back
//                            -> "written" and "guarded" (outputs that it gave, and those written straight to
//                               their buffers), "workspace", "weights_checked", and "changed" with
//                               "changed_offset" if a weight or its guards differ from its file. A worker
//                               that guards the backend's own allocations adds "allocations_guarded", and for
//                               a broken guard "damaged_allocation", "damaged_offset" and "damaged_bytes".
//                               One that saw an undeclared accelerator in use adds its fields, as open's,
//                               after "used.". One whose backend says what ran adds "implementation",
//                               "config" and "fell_back". With `brief_hold_up` it may answer
//                               "held_too_briefly". `keep_file` says that later calls will bring the same
//                               file
//   capture                  as run, into a graph
//   repeat {as run, and calls, in_place}
//                            compares each call's `out` with the file's, and then leaves the farthest there
//                            -> "seconds", and a sample for each call: its distance, or -1 for infinity
//   begin_timing {as run, and graph, cold_cache, in_place, compare}
//                            sets a call up -> "events", "graph", "cold_cache". Any request but these four
//                            ends it:
//   sample_stages            an eager call -> "marks", and a sample for each
//   sample {last, read_state, fresh, fresh_offset, fresh_bytes}
//                            first loads those bytes of the input `fresh` from the file again
//                            -> one sample, and the device's state. Outputs are poisoned before the last
//   end_timing               -> as run
//   sample_drift             with `compare`, after end_timing -> as repeat, for the samples
//   replay                   as run, through the captured graph and its buffers
//   loaded                   -> "paths", a line for each file or package folder loaded for the backend
//   release_graph, ceilings
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "reference/core/names.h"
#include "reference/core/params.h"
#include "reference/core/tensor.h"

namespace moecheck {

inline constexpr int kWorkerSocket = 3;  // the descriptor on which a worker finds the harness
inline constexpr size_t kLongestMessage = size_t{4} << 20;

// A tensor's place in a memory file: `bytes` at `offset`, with `guard` bytes before and after.
struct Region {
  std::string name;
  TensorType type;
  Shape strides;  // in elements
  int64_t offset = 0;
  int64_t bytes = 0;
  int64_t guard = 0;

  int64_t begin() const { return offset - guard; }
  int64_t extent() const { return bytes + 2 * guard; }
  bool operator==(const Region&) const = default;
};

struct Request {
  int64_t id = 0;  // as it was decoded
  std::string command;
  Params options;
  Params params;  // the op's
  std::vector<Region> weights;
  std::vector<Region> inputs;
  std::vector<Region> outputs;
  Region workspace;  // its guards alone: only the worker learns its size
};

enum class ReplyStatus : uint8_t {
  Ok,
  Unsupported,
  Malformed,
  NoMemory,
  NotCapturable,
  ReturnedError,
  Error,
  Compiling,
};
inline constexpr EnumNames<ReplyStatus, 8> kReplyStatusNames{
    "status",
    {"ok", "unsupported", "malformed", "no_memory", "not_capturable", "returned_error", "error",
     "compiling"}};

// Unless it is Ok, "message" says why, and "healthy" that the worker can go on all the same.
struct Reply {
  int64_t id = 0;
  ReplyStatus status = ReplyStatus::Ok;
  Params fields;
  std::vector<double> samples;
};

std::string encode(const Request& request, int64_t id = 0);
std::string encode(const Reply& reply);

// These throw InputError on anything that encode() could not have written.
Request decode_request(std::string_view text);
Reply decode_reply(std::string_view text);

}  // namespace moecheck
