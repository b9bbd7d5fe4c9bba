// The plug-in's entry points. docs/hip.md describes the backend.
#include <moecheck/backend.h>

#include "ops.h"
#include "profile.h"
#include "services.h"

namespace hip_backend {
namespace {

// Turns a function that may throw into an entry point.
template <class Body>
moecheck_status answer(const moecheck_reply* reply, const Body& body) {
  try {
    body();
  } catch (const std::exception& error) {
    const bool refused = dynamic_cast<const Unsupported*>(&error) != nullptr;
    return moecheck_refuse(reply, refused ? MOECHECK_UNSUPPORTED : MOECHECK_ERROR, error.what());
  }
  return MOECHECK_OK;
}

// Returns the bytes of workspace that the op takes.
size_t walk_op(void* instance, const Call& call, const Weights& weights, Queue::Mode mode) {
  Queue queue(*static_cast<Device*>(instance), call, mode);
  const std::string op = call.op();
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

void describe(const moecheck_reply* reply) {
  moecheck_put_text(reply, "name", BACKEND_NAME);
  moecheck_put_text(reply, "version", BACKEND_VERSION);
  moecheck_put_text(reply, "tactics", tactic_names().c_str());
  moecheck_put_bool(reply, "deterministic", 1);
  moecheck_put_bool(reply, "batch_invariant", 1);
}

moecheck_status open_device(int32_t index, void** instance, const moecheck_reply* reply) {
  return answer(reply, [&] {
    auto device = std::make_unique<Device>(index);
    device->describe(reply);
    *instance = device.release();
  });
}

moecheck_status accept_call(void* instance, const moecheck_call* abi, const moecheck_reply* reply) {
  return answer(reply, [&] {
    const Call call(abi);
    walk_op(instance, call, Weights(call), Queue::Mode::Rehearse);
    if (call.op() == "moe_layer") moecheck_put_text(reply, "stages", layer_stages(call).c_str());
    if (!is_batch_invariant(call)) moecheck_put_bool(reply, "batch_invariant", 0);
  });
}

moecheck_status profile(void* instance, const moecheck_call* abi, const moecheck_reply* reply) {
  const Call call(abi);
  return answer(reply,
                [&] { put_profile(call, read_tactic(*static_cast<Device*>(instance), call).target, reply); });
}

moecheck_status reload(void* /*instance*/, void* prepared, const moecheck_call* abi,
                       const moecheck_reply* reply) {
  return answer(reply, [&] { static_cast<Weights*>(prepared)->pack(Call(abi), stream_of(abi->stream)); });
}

moecheck_status prepare(void* /*instance*/, const moecheck_call* abi, void** prepared,
                        const moecheck_reply* reply) {
  return answer(reply, [&] {
    auto weights = std::make_unique<Weights>(Call(abi));
    weights->pack(Call(abi), stream_of(abi->stream));
    *prepared = weights.release();
  });
}

moecheck_status workspace_size(void* instance, void* prepared, const moecheck_call* abi, size_t* bytes,
                               const moecheck_reply* reply) {
  return answer(reply, [&] {
    *bytes = walk_op(instance, Call(abi), *static_cast<Weights*>(prepared), Queue::Mode::Rehearse);
  });
}

moecheck_status run(void* instance, void* prepared, const moecheck_call* abi, const moecheck_reply* reply) {
  return answer(reply,
                [&] { walk_op(instance, Call(abi), *static_cast<Weights*>(prepared), Queue::Mode::Run); });
}

const moecheck_backend kEntryPoints{
    .size = sizeof(moecheck_backend),
    .abi_version = MOECHECK_ABI_VERSION,
    .describe = describe,
    .open = open_device,
    .close = [](void* instance) { delete static_cast<Device*>(instance); },
    .accept = accept_call,
    .profile = profile,
    .prepare = prepare,
    .release = [](void*, void* prepared) { delete static_cast<Weights*>(prepared); },
    .workspace_size = workspace_size,
    .run = run,
    .device = &kServices,
    .reload = reload,
};

}  // namespace
}  // namespace hip_backend

const moecheck_backend* moecheck_get_backend() { return &hip_backend::kEntryPoints; }
