#include "harness/backend/worker/weight_set.h"

#include "harness/backend/worker/abi_values.h"
#include "harness/backend/worker/refusal.h"

namespace moecheck {

WeightSet::WeightSet(const Plugin& plugin, const Request& request, const Descriptor& file)
    : plugin_(&plugin),
      params_(request.params),
      original_(std::make_unique<Mapping>(file, Mapping::Access::Read)) {
  const PluginDevice& device = plugin.device();
  if (device.is_host()) {
    const auto pages = std::make_shared<Mapping>(file, Mapping::Access::CopyOnWrite);
    for (const Region& region : request.weights) buffers_.emplace_back(device, region, pages);
  } else {
    buffers_ = allocate_all(device, request.weights);
    load(file);
  }

  const moecheck_backend& functions = plugin.functions();
  if (functions.prepare == nullptr) return;
  const AbiCall call(request, params_, tensors(), {}, device.stream());
  Answers answers;
  void* prepared = nullptr;
  answers.check(functions.prepare(plugin.instance(), call.get(), &prepared, answers.reply()), "prepare");
  prepared_ = DeviceHandle(prepared, [&plugin](void* owned) {
    if (plugin.functions().release != nullptr) plugin.functions().release(plugin.instance(), owned);
  });
  device.synchronize();
}

void WeightSet::reload(const Request& request, const Descriptor& file) {
  const moecheck_backend& functions = plugin_->functions();
  if (functions.prepare != nullptr && functions.reload == nullptr) {
    throw Refusal(ReplyStatus::Unsupported,
                  "the backend prepares its weights and cannot reload them in place");
  }
  original_ = std::make_unique<Mapping>(file, Mapping::Access::Read);
  load(file);
  if (functions.reload == nullptr) return;
  const AbiCall call(request, params_, tensors(), {}, plugin_->device().stream());
  Answers answers;
  answers.check(functions.reload(plugin_->instance(), prepared(), call.get(), answers.reply()), "reload");
  plugin_->device().synchronize();
}

void WeightSet::load(const Descriptor& file) const {
  Spans spans;
  for (const Buffer& buffer : buffers_) buffer.load(*original_, spans, &file);
  plugin_->device().transfer(spans);
}

void WeightSet::expect_guards(Spans& spans) const {
  for (const Buffer& buffer : buffers_) buffer.expect_guards(*original_, spans);
}

std::vector<moecheck_tensor> WeightSet::tensors() const { return tensors_of(buffers_); }

Params WeightSet::changes(bool guards_only) const {
  for (const Buffer& buffer : buffers_) {
    if (const std::optional<int64_t> offset = buffer.first_change(*original_, guards_only)) {
      return {{"changed", buffer.region().name}, {"changed_offset", *offset}};
    }
  }
  return {};
}

}  // namespace moecheck
