// The ABI's entry points, for a backend whose functions take C++ types and throw.
#pragma once

#include <memory>

#include "services.h"

namespace plumbing {

// `Backend` names its Device, Call and Weights, and kDeviceType. Weights hold only shapes until they are
// packed.
//   describe(reply), accept(device, call, reply), profile(device, call, reply)   as in the ABI
//   pack(device, call, weights)      allocates the first time, and later moves nothing
//   rehearse(device, call, weights)  launches nothing, and returns the bytes of workspace
//   run(device, call, weights)
template <class Backend>
class EntryPoints {
 public:
  static const moecheck_backend* table() {
    static constexpr moecheck_device kServices = Services<Device>::table(Backend::kDeviceType);
    static constexpr moecheck_backend kTable{
        .size = sizeof(moecheck_backend),
        .abi_version = MOECHECK_ABI_VERSION,
        .describe = Backend::describe,
        .open = open,
        .close = [](void* instance) { delete &device_of(instance); },
        .accept = inquire<Backend::accept>,
        .profile = inquire<Backend::profile>,
        .prepare = prepare,
        .release = [](void*, void* prepared) { delete &weights_of(prepared); },
        .workspace_size = workspace_size,
        .run = with_weights<Backend::run>,
        .device = &kServices,
        .reload = with_weights<Backend::pack>,
    };
    return &kTable;
  }

 private:
  using Device = typename Backend::Device;
  using Call = typename Backend::Call;
  using Weights = typename Backend::Weights;

  static Device& device_of(void* instance) { return *static_cast<Device*>(instance); }
  static Weights& weights_of(void* prepared) { return *static_cast<Weights*>(prepared); }

  template <class Body>
  static moecheck_status answer(const moecheck_reply* reply, const Body& body) {
    try {
      body();
      return MOECHECK_OK;
    } catch (const Unsupported& reason) {
      return moecheck_refuse(reply, MOECHECK_UNSUPPORTED, reason.what());
    } catch (const std::exception& error) {
      return moecheck_refuse(reply, MOECHECK_ERROR, error.what());
    }
  }

  static moecheck_status open(int32_t index, void** instance, const moecheck_reply* reply) {
    return answer(reply, [&] {
      auto device = std::make_unique<Device>(index);
      device->describe(reply);
      *instance = device.release();
    });
  }

  template <auto kBody>
  static moecheck_status inquire(void* instance, const moecheck_call* call, const moecheck_reply* reply) {
    return answer(reply, [&] { kBody(device_of(instance), Call(call), reply); });
  }

  template <auto kBody>
  static moecheck_status with_weights(void* instance, void* prepared, const moecheck_call* call,
                                      const moecheck_reply* reply) {
    return answer(reply, [&] { kBody(device_of(instance), Call(call), weights_of(prepared)); });
  }

  static moecheck_status prepare(void* instance, const moecheck_call* call, void** prepared,
                                 const moecheck_reply* reply) {
    return answer(reply, [&] {
      auto weights = std::make_unique<Weights>(Call(call));
      Backend::pack(device_of(instance), Call(call), *weights);
      *prepared = weights.release();
    });
  }

  static moecheck_status workspace_size(void* instance, void* prepared, const moecheck_call* call,
                                        size_t* bytes, const moecheck_reply* reply) {
    return answer(reply,
                  [&] { *bytes = Backend::rehearse(device_of(instance), Call(call), weights_of(prepared)); });
  }
};

}  // namespace plumbing
