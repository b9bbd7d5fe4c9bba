// The plug-in's entry points. docs/cuda.md describes the backend.
#include "../plumbing/entry_points.h"
#include "ops.h"
#include "profile.h"
#include "schedule.h"

namespace cuda_backend {
namespace {

constexpr const char* kFeatures =
    "any_scheme,group_size,weight_on_act,routed_scale,latent,zero_experts,shared_limit,expert_scale,"
    "sparsemixer,route_int64,quantized_x,masked_rows,contiguous_rows,align,activation_quantize,combine,"
    "dispatch,redundant";

void add_op(Queue& queue, const Weights& weights) {
  const std::string_view op = queue.call().op();
  if (op == "moe_layer") {
    add_layer(queue, weights);
  } else if (op == "route") {
    add_router(queue);
  } else if (op == "quantize") {
    add_quantize(queue);
  } else if (op == "gemm") {
    add_gemm(queue, *weights.b);
  } else if (op == "activation") {
    add_activation(queue);
  } else if (op == "experts") {
    add_experts(queue, *weights.routed);
  } else if (op == "align") {
    add_align(queue);
  } else if (op == "activation_quantize") {
    add_activation_quantize(queue);
  } else if (op == "combine") {
    add_combine(queue);
  } else {
    throw Unsupported("op " + std::string(op) + " is not implemented");
  }
}

struct Backend {
  using Device = Gpu;
  using Call = cuda_backend::Call;
  using Weights = cuda_backend::Weights;
  static constexpr DLDeviceType kDeviceType = kDLCUDA;

  static void describe(const moecheck_reply* reply) {
    moecheck_put_text(reply, "name", "cuda");
    moecheck_put_text(reply, "version", BACKEND_VERSION);
    moecheck_put_text(reply, "tactics", kTactics);
    moecheck_put_text(reply, "features", kFeatures);
    moecheck_put_bool(reply, "deterministic", 1);
    moecheck_put_bool(reply, "batch_invariant", 1);
  }

  static void accept(Gpu& gpu, const Call& call, const moecheck_reply* reply) {
    uses_wgmma(gpu, call);
    rehearse(gpu, call, Weights(call));
    if (call.op() == "moe_layer") moecheck_put_text(reply, "stages", layer_stages(call).c_str());
    if (!is_batch_invariant(call)) moecheck_put_bool(reply, "batch_invariant", 0);
  }

  static void profile(Gpu& gpu, const Call& call, const moecheck_reply* reply) {
    put_profile(gpu, call, reply);
  }
  static void pack(Gpu& gpu, const Call& call, Weights& weights) {
    weights.pack(call, gpu.stream(call.stream()));
  }

  static size_t rehearse(Gpu& gpu, const Call& call, const Weights& weights) {
    Queue queue(gpu, call);
    add_op(queue, weights);
    return queue.workspace_used();
  }

  static void run(Gpu& gpu, const Call& call, const Weights& weights) {
    Queue queue(gpu, call, {static_cast<std::byte*>(call.abi().workspace), call.abi().workspace_size});
    add_op(queue, weights);
  }
};

}  // namespace
}  // namespace cuda_backend

const moecheck_backend* moecheck_get_backend() {
  return plumbing::EntryPoints<cuda_backend::Backend>::table();
}
