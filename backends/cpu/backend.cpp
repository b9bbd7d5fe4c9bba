// The backend `cpu`: every scheme, dequantized to fp32 and multiplied by Eigen.
#include <moecheck/backend.h>

#include <cstdlib>

#include "activation.h"
#include "collective.h"
#include "expert_parts.h"
#include "host.h"
#include "layer.h"
#include "parts.h"
#include "quantizer.h"
#include "router.h"

namespace cpu_backend {
namespace {

enum class Op : uint8_t {
  Layer,
  Route,
  Quantize,
  Gemm,
  Activation,
  Experts,
  Align,
  ActivationQuantize,
  Combine
};

Op read_op(const Call& call) {
  return static_cast<Op>(choice(call, "op",
                                {"moe_layer", "route", "quantize", "gemm", "activation", "experts", "align",
                                 "activation_quantize", "combine"}));
}

// No exception may cross the ABI.
moecheck_status guarded(const moecheck_reply* reply, const std::function<void()>& body) {
  try {
    body();
    return MOECHECK_OK;
  } catch (const Unsupported& what) {
    return moecheck_refuse(reply, MOECHECK_UNSUPPORTED,
                           (std::string("does not take ") + what.what()).c_str());
  } catch (const std::exception& error) {
    return moecheck_refuse(reply, MOECHECK_ERROR, error.what());
  }
}

void describe(const moecheck_reply* reply) {
  moecheck_put_text(reply, "name", "cpu");
  moecheck_put_text(reply, "version", BACKEND_VERSION);
  moecheck_put_text(reply, "features",
                    "any_scheme,group_size,weight_on_act,routed_scale,latent,zero_experts,shared_limit,"
                    "route_int64,expert_scale,sparsemixer,quantized_x,masked_rows,contiguous_rows,dispatch,"
                    "redundant,rank_scales,align,activation_quantize,combine");
  moecheck_put_bool(reply, "collective", 1);
  moecheck_put_bool(reply, "deterministic", 1);
  moecheck_put_bool(reply, "batch_invariant", 0);  // Eigen orders its sums by the shape
}

// The instance is the World under --ranks, where all ranks share the one CPU device, and else null.
moecheck_status open_host(int32_t device_index, void** instance, const moecheck_reply* reply) {
  const bool among_ranks = std::getenv("MOECHECK_RANKS") != nullptr;
  if (device_index != 0 && !among_ranks)
    return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, "the only CPU device is 0");
  return guarded(reply, [&] {
    describe_host(reply);
    *instance = among_ranks ? new World() : nullptr;
  });
}

void close_host(void* instance) { delete static_cast<World*>(instance); }

// Reading the parameters refuses any value that this backend does not know.
moecheck_status accept_call(void* /*instance*/, const Call* call, const moecheck_reply* reply) {
  return guarded(reply, [&] {
    const Op op = read_op(*call);
    const Router router(*call);
    const Activation activation(*call);
    if (moecheck_find_param(call, "scheme") != nullptr) read_scheme(*call);
    if (op == Op::Layer) moecheck_put_text(reply, "stages", layer_stages(*call).c_str());
  });
}

// The order of the sums and the activation's last bit stay open.
moecheck_status give_profile(void* /*instance*/, const Call* call, const moecheck_reply* reply) {
  return guarded(reply, [&] {
    const Op op = read_op(*call);
    moecheck_put_text(reply, "name", "cpu");
    const bool has_experts = op == Op::Layer || op == Op::Experts;
    const bool on_ranks = moecheck_find_param(call, "ranks") != nullptr;
    moecheck_put_text(reply, "round",
                      on_ranks      ? "gemm1,act,out,rank"
                      : has_experts ? "gemm1,act,out"
                                    : "act,out");
    if (has_experts) moecheck_put_text(reply, "epilogue", "bias,w");
    if (op == Op::Combine) moecheck_put_text(reply, "combine", "f32");
    if (!has_experts && op != Op::Quantize && op != Op::ActivationQuantize) return;
    const Storage activations = read_scheme(*call).activations;
    if (activations.coverage == Coverage::Unscaled) return;
    if (op != Op::ActivationQuantize)
      moecheck_put_text(reply, "x_quant", Quantizer(*call, activations, "x_scale").variant());
    if (op != Op::Quantize)
      moecheck_put_text(reply, "act_quant", Quantizer(*call, activations, "act_scale").variant());
  });
}

moecheck_status run(void* instance, void* /*prepared*/, const Call* call, const moecheck_reply* reply) {
  return guarded(reply, [&] {
    switch (read_op(*call)) {
      case Op::Layer:
        return instance != nullptr ? run_collective_layer(*call, *static_cast<World*>(instance))
                                   : run_layer(*call);
      case Op::Route:
        return static_cast<void>(Router(*call).run());
      case Op::Quantize:
        return run_quantize(*call);
      case Op::Gemm:
        return run_gemm(*call);
      case Op::Activation:
        return run_activation(*call);
      case Op::Experts:
        return run_experts(*call);
      case Op::Align:
        return run_align(*call);
      case Op::ActivationQuantize:
        return run_activation_quantize(*call);
      case Op::Combine:
        return run_combine(*call);
    }
  });
}

moecheck_status give_ceilings(void* instance, const moecheck_reply* reply) {
  return guarded(reply, [&] {
    if (instance != nullptr) static_cast<World*>(instance)->measure_link(reply);
    measure_ceilings(reply);
  });
}

constexpr moecheck_device kHost{
    .size = sizeof(moecheck_device), .device_type = kDLCPU, .measure_ceilings = give_ceilings};

constexpr moecheck_backend kBackend{.size = sizeof(moecheck_backend),
                                    .abi_version = MOECHECK_ABI_VERSION,
                                    .describe = describe,
                                    .open = open_host,
                                    .close = close_host,
                                    .accept = accept_call,
                                    .profile = give_profile,
                                    .run = run,
                                    .device = &kHost};

}  // namespace
}  // namespace cpu_backend

const moecheck_backend* moecheck_get_backend() { return &cpu_backend::kBackend; }
