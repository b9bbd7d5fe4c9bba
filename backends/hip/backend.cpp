// The plug-in's entry points. docs/hip.md describes the backend.
#include "../plumbing/entry_points.h"
#include "ops.h"
#include "profile.h"

namespace hip_backend {
namespace {

// Returns the bytes of workspace that the op takes.
size_t walk_op(Device& device, const Call& call, const Weights& weights, Queue::Mode mode) {
  Queue queue(device, call, mode);
  const std::string op(call.op());
  if (op == "moe_layer") {
    add_layer(queue, weights);
  } else if (op == "gemm") {
    add_gemm_op(queue, weights["b"]);
  } else if (op == "route") {
    add_router(queue);
  } else if (op == "quantize") {
    add_quantize_op(queue);
  } else if (op == "activation") {
    add_activation_op(queue);
  } else {
    require(op == "layout", "op " + op + " is not implemented");
    add_layout_op(queue);
  }
  return queue.workspace_taken();
}

struct Backend {
  using Device = hip_backend::Device;
  using Call = hip_backend::Call;
  using Weights = hip_backend::Weights;
  static constexpr DLDeviceType kDeviceType = kHasMatrixCores ? kDLROCM : kDLCUDA;

  static void describe(const moecheck_reply* reply) {
    moecheck_put_text(reply, "name", BACKEND_NAME);
    moecheck_put_text(reply, "version", BACKEND_VERSION);
    moecheck_put_text(reply, "tactics", tactic_names().c_str());
    moecheck_put_bool(reply, "deterministic", 1);
    moecheck_put_bool(reply, "batch_invariant", 1);
  }

  static void accept(Device& device, const Call& call, const moecheck_reply* reply) {
    rehearse(device, call, Weights(call));
    if (call.op() == "moe_layer") moecheck_put_text(reply, "stages", layer_stages(call).c_str());
    if (!is_batch_invariant(call)) moecheck_put_bool(reply, "batch_invariant", 0);
  }

  static void profile(Device& device, const Call& call, const moecheck_reply* reply) {
    put_profile(call, read_tactic(device, call).target, reply);
  }

  static void pack(Device& /*device*/, const Call& call, Weights& weights) {
    weights.pack(call, call.stream());
  }

  static size_t rehearse(Device& device, const Call& call, const Weights& weights) {
    return walk_op(device, call, weights, Queue::Mode::Rehearse);
  }

  static void run(Device& device, const Call& call, const Weights& weights) {
    walk_op(device, call, weights, Queue::Mode::Run);
  }
};

}  // namespace
}  // namespace hip_backend

const moecheck_backend* moecheck_get_backend() {
  return plumbing::EntryPoints<hip_backend::Backend>::table();
}
