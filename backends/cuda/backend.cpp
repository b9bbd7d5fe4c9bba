// The plug-in's entry points. docs/cuda.md describes the backend.
#include <moecheck/backend.h>

#include "errors.h"
#include "ops.h"
#include "profile.h"
#include "schedule.h"
#include "services.h"

namespace cuda_backend {
namespace {

constexpr const char* kFeatures =
    "any_scheme,group_size,weight_on_act,routed_scale,latent,zero_experts,shared_limit,expert_scale,"
    "sparsemixer,route_int64,quantized_x,masked_rows,contiguous_rows,align,activation_quantize,combine,"
    "dispatch,redundant";

template <class Body>
moecheck_status guarded(const moecheck_reply* reply, const Body& body) {
  try {
    body();
    return MOECHECK_OK;
  } catch (const Unsupported& reason) {
    return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, reason.what());
  } catch (const std::exception& error) {
    return moecheck_refuse(reply, MOECHECK_ERROR, error.what());
  }
}

Gpu& gpu_of(void* instance) { return *static_cast<Gpu*>(instance); }
Weights& weights_of(void* prepared) { return *static_cast<Weights*>(prepared); }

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

void describe(const moecheck_reply* reply) {
  moecheck_put_text(reply, "name", "cuda");
  moecheck_put_text(reply, "version", BACKEND_VERSION);
  moecheck_put_text(reply, "tactics", kTactics);
  moecheck_put_text(reply, "features", kFeatures);
  moecheck_put_bool(reply, "deterministic", 1);
  moecheck_put_bool(reply, "batch_invariant", 1);
}

moecheck_status open(int32_t device_index, void** instance, const moecheck_reply* reply) {
  return guarded(reply, [&] {
    auto gpu = std::make_unique<Gpu>(device_index);
    const cudaDeviceProp& device = gpu->properties();
    int driver = 0;
    check(cudaDriverGetVersion(&driver));
    const std::string version =
        "CUDA " + std::to_string(driver / 1000) + "." + std::to_string(driver % 1000 / 10);
    moecheck_put_text(reply, "device", device.name);
    moecheck_put_text(reply, "arch", ("sm_" + std::to_string(device.major * 10 + device.minor)).c_str());
    moecheck_put_text(reply, "driver", version.c_str());
    moecheck_put_int(reply, "compute_units", device.multiProcessorCount);
    moecheck_put_int(reply, "memory_bytes", static_cast<int64_t>(device.totalGlobalMem));
    *instance = gpu.release();
  });
}

moecheck_status accept(void* instance, const moecheck_call* raw, const moecheck_reply* reply) {
  return guarded(reply, [&] {
    const Call call(raw);
    uses_wgmma(gpu_of(instance), call);
    Queue queue(gpu_of(instance), call);
    add_op(queue, Weights(call));
    if (call.op() == "moe_layer") moecheck_put_text(reply, "stages", layer_stages(call).c_str());
    if (!is_batch_invariant(call)) moecheck_put_bool(reply, "batch_invariant", 0);
  });
}

moecheck_status profile(void* instance, const moecheck_call* raw, const moecheck_reply* reply) {
  return guarded(reply, [&] { put_profile(gpu_of(instance), Call(raw), reply); });
}

moecheck_status prepare(void* instance, const moecheck_call* raw, void** prepared,
                        const moecheck_reply* reply) {
  return guarded(reply, [&] {
    const Call call(raw);
    auto weights = std::make_unique<Weights>(call);
    weights->pack(call, gpu_of(instance).stream(call.stream()));
    *prepared = weights.release();
  });
}

moecheck_status reload(void* instance, void* prepared, const moecheck_call* raw,
                       const moecheck_reply* reply) {
  const Call call(raw);
  return guarded(reply, [&] { weights_of(prepared).pack(call, gpu_of(instance).stream(call.stream())); });
}

moecheck_status workspace_size(void* instance, void* prepared, const moecheck_call* raw, size_t* bytes,
                               const moecheck_reply* reply) {
  return guarded(reply, [&] {
    const Call call(raw);
    Queue queue(gpu_of(instance), call);
    add_op(queue, weights_of(prepared));
    *bytes = queue.workspace_used();
  });
}

moecheck_status run(void* instance, void* prepared, const moecheck_call* raw, const moecheck_reply* reply) {
  return guarded(reply, [&] {
    const Call call(raw);
    Queue queue(gpu_of(instance), call, {static_cast<std::byte*>(raw->workspace), raw->workspace_size});
    add_op(queue, weights_of(prepared));
  });
}

const moecheck_backend kBackend{
    .size = sizeof(moecheck_backend),
    .abi_version = MOECHECK_ABI_VERSION,
    .describe = describe,
    .open = open,
    .close = [](void* instance) { delete &gpu_of(instance); },
    .accept = accept,
    .profile = profile,
    .prepare = prepare,
    .release = [](void*, void* prepared) { delete &weights_of(prepared); },
    .workspace_size = workspace_size,
    .run = run,
    .device = &kServices,
    .reload = reload,
};

}  // namespace
}  // namespace cuda_backend

const moecheck_backend* moecheck_get_backend() { return &cuda_backend::kBackend; }
