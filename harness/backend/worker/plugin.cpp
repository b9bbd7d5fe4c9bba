#include "harness/backend/worker/plugin.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "harness/backend/worker/abi_values.h"
#include "harness/backend/worker/refusal.h"
#include "harness/backend/worker/service_trial.h"

namespace moecheck {
namespace {

[[noreturn]] void reject(const std::string& reason) { throw Refusal(ReplyStatus::Error, reason); }

// A backend built against an earlier header has a shorter struct, whose later members read as null.
template <typename Table>
Table widened(const Table& theirs) {
  Table ours{};
  std::memcpy(&ours, &theirs, std::min(theirs.size, sizeof(Table)));
  return ours;
}

// So small a share of the device's memory that no case is likely to miss it.
size_t pool_bytes(const Params& device) {
  const auto told = device.entries().find("memory_bytes");
  const auto* memory = told != device.entries().end() ? std::get_if<int64_t>(&told->second) : nullptr;
  return memory != nullptr ? std::clamp<int64_t>(*memory / 256, 0, int64_t{256} << 20) : size_t{4} << 20;
}

}  // namespace

Plugin::Plugin(const std::string& path) {
  // Never closed: device runtimes run code of theirs at exit.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) reject(fmt::format("it cannot be loaded: {}", dlerror()));
  const auto entry =
      reinterpret_cast<decltype(&moecheck_get_backend)>(dlsym(library, "moecheck_get_backend"));
  if (entry == nullptr) reject("it does not export moecheck_get_backend");
  const moecheck_backend* table = entry();
  if (table == nullptr) reject("moecheck_get_backend returned null");
  if (table->abi_version != MOECHECK_ABI_VERSION) {
    reject(fmt::format("it was built for ABI version {}, and this moecheck has version {}",
                       table->abi_version, MOECHECK_ABI_VERSION));
  }
  functions_ = widened(*table);
  if (functions_.describe == nullptr || functions_.open == nullptr || functions_.close == nullptr ||
      functions_.accept == nullptr || functions_.run == nullptr) {
    reject("its moecheck_backend must set size, describe, open, close, accept and run");
  }
}

Plugin::~Plugin() {
  device_.reset();
  if (is_open_) functions_.close(instance_);
}

Params Plugin::describe() const {
  Answers answers;
  functions_.describe(answers.reply());
  return answers.values();
}

Params Plugin::open(int device_index, bool reuses_buffers) {
  Answers answers;
  answers.check(functions_.open(device_index, &instance_, answers.reply()), "open");
  is_open_ = true;
  const moecheck_device host{.size = sizeof(moecheck_device), .device_type = kDLCPU};
  device_.emplace(functions_.device != nullptr ? widened(*functions_.device) : host, instance_, device_index,
                  reuses_buffers ? pool_bytes(answers.values()) : 0);
  try_services(*device_);
  Params fields = answers.values();
  fields.merge({{"host", device_->is_host()},
                {"events", device_->has_events()},
                {"graphs", device_->has_graphs()},
                {"streams", device_->has_streams()}});
  return fields;
}

Params Plugin::accept(const Request& request) const {
  const auto without_data = [&](std::initializer_list<const std::vector<Region>*> lists) {
    std::vector<moecheck_tensor> tensors;
    for (const std::vector<Region>* list : lists) {
      for (const Region& region : *list) tensors.push_back(abi_tensor(region, nullptr, device().location()));
    }
    return tensors;
  };
  const AbiCall call(request, request.params, without_data({&request.weights, &request.inputs}),
                     without_data({&request.outputs}), nullptr);
  Answers answers;
  answers.check(functions_.accept(instance_, call.get(), answers.reply()), "accept");
  Params fields = answers.values();
  if (functions_.profile != nullptr) {
    Answers profile;
    const moecheck_status status = functions_.profile(instance_, call.get(), profile.reply());
    // A backend may take a case without vouching for its arithmetic.
    if (status == MOECHECK_UNSUPPORTED) return fields;
    profile.check(status, "profile");
    fields.merge(profile.values(), "profile.");
  }
  return fields;
}

}  // namespace moecheck
