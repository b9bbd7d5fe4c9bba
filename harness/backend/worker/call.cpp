#include "harness/backend/worker/call.h"

#include <fmt/core.h>

#include <algorithm>

#include "harness/backend/worker/refusal.h"

namespace moecheck {
namespace {

constexpr size_t kLargestWorkspace = size_t{1} << 42;

std::vector<moecheck_tensor> weights_and_inputs(const WeightSet& weights, const std::vector<Buffer>& inputs) {
  std::vector<moecheck_tensor> tensors = weights.tensors();
  for (const Buffer& input : inputs) tensors.push_back(input.tensor());
  return tensors;
}

}  // namespace

Call::Call(const Plugin& plugin, std::shared_ptr<const WeightSet> weights, Request request,
           const Mapping& frame)
    : plugin_(&plugin),
      weights_(std::move(weights)),
      request_(std::move(request)),
      inputs_(allocate_all(plugin.device(), request_.inputs)),
      outputs_(allocate_all(plugin.device(), request_.outputs)),
      abi_(request_, weights_->params(), weights_and_inputs(*weights_, inputs_), tensors_of(outputs_),
           plugin.device().stream()) {
  allocate_workspace();
  load(frame, request_.options.integer("poison"));
}

void Call::allocate_workspace() {
  const moecheck_backend& functions = plugin_->functions();
  if (functions.workspace_size == nullptr) return;
  size_t bytes = 0;
  Answers answers;
  answers.check(functions.workspace_size(plugin_->instance(), weights_->prepared(), abi_.get(), &bytes,
                                         answers.reply()),
                "workspace_size");
  if (bytes > kLargestWorkspace) {
    throw Refusal(ReplyStatus::Error, fmt::format("workspace_size() asked for {} bytes", bytes));
  }
  workspace_.emplace(plugin_->device(), request_.workspace, static_cast<int64_t>(bytes));
  abi_.set_workspace(workspace_->data(), bytes);
}

void Call::load(const Mapping& frame, uint8_t poison_value) const {
  Spans spans = poison_spans(poison_value);
  for (const Buffer& input : inputs_) input.load(frame, spans);
  for (const Buffer& output : outputs_) output.load_guards(frame, spans);
  if (workspace_) workspace_->load_guards(frame, spans);
  plugin_->device().transfer(spans);
}

void Call::load_inputs(const Mapping& frame) const {
  Spans spans;
  for (const Buffer& input : inputs_) input.load(frame, spans);
  plugin_->device().transfer(spans);
}

void Call::load_input_part(const Mapping& frame, const std::string& name, int64_t offset,
                           int64_t bytes) const {
  for (const Buffer& input : inputs_) {
    if (input.region().name == name)
      plugin_->device().upload(input.data() + offset, frame.at(input.region().offset + offset), bytes);
  }
}

// A transfer waits, so a backend that works on a stream of its own does not race with the poison.
void Call::poison(uint8_t value) const { plugin_->device().transfer(poison_spans(value)); }

Spans Call::poison_spans(uint8_t value) const {
  Spans spans;
  for (const Buffer& output : outputs_) output.poison(value, spans);
  if (workspace_) workspace_->poison(value, spans);
  return spans;
}

const Buffer& Call::out() const {
  return *std::ranges::find(outputs_, "out", [](const Buffer& output) { return output.region().name; });
}

void Call::capture() {
  // An eager call comes first, so that lazy initialization stays out of the graph.
  launch();
  plugin_->device().synchronize();
  graph_ = plugin_->device().capture([&] { enqueue(abi_.get()); });
}

void Call::launch() const {
  if (graph_) return plugin_->device().launch(*graph_);
  launch_eagerly(abi_.get());
}

void Call::launch_marked(const std::function<void(const char*)>& on_mark) const {
  struct Listener {
    const std::function<void(const char*)>* on_mark;
    std::exception_ptr failure;  // must not unwind through the backend
  } listener{&on_mark, nullptr};
  moecheck_call call = *abi_.get();
  call.mark_context = &listener;
  call.mark = [](void* context, const char* stage) {
    auto& self = *static_cast<Listener*>(context);
    try {
      if (!self.failure) (*self.on_mark)(stage);
    } catch (...) {
      self.failure = std::current_exception();
    }
  };
  launch_eagerly(&call);
  if (listener.failure) std::rethrow_exception(listener.failure);
}

void Call::launch_eagerly(const moecheck_call* call) const {
  try {
    enqueue(call);
  } catch (const Refusal&) {
    // What it queued before it gave up must end before its buffers go, and may have faulted the device.
    plugin_->device().synchronize();
    throw;
  }
}

void Call::enqueue(const moecheck_call* call) const {
  Answers answers;
  answers.check(plugin_->functions().run(plugin_->instance(), weights_->prepared(), call, answers.reply()),
                "run");
}

Params Call::finish(const Mapping& frame, bool check_weights) const {
  const PluginDevice& device = plugin_->device();
  Spans spans;
  std::vector<std::string> names;
  for (const Buffer& output : outputs_) {
    output.store(frame, spans);
    names.push_back(output.region().name);
  }
  for (const Buffer& input : inputs_) input.store(frame, spans);
  // These guards are compared where they are, and fetched only to show where one is broken.
  if (workspace_) workspace_->expect_guards(frame, spans);
  weights_->expect_guards(spans);
  const bool intact = device.transfer(spans);
  if (!intact && workspace_) {
    Spans guards;
    workspace_->store_guards(frame, guards);
    device.transfer(guards);
  }
  Params fields = check_weights || !intact ? weights_->changes(!check_weights) : Params();
  fields.merge({{"written", join(names)},
                {"guarded", join(names)},
                {"workspace", abi_.get()->workspace_size > 0},
                {"weights_checked", check_weights}});
  return fields;
}

}  // namespace moecheck
