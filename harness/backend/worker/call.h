#pragma once

#include <optional>

#include "harness/backend/worker/abi_values.h"
#include "harness/backend/worker/weight_set.h"

namespace moecheck {

// One call of the backend with buffers of its own, which can be launched any number of times.
class Call {
 public:
  Call(const Plugin& plugin, std::shared_ptr<const WeightSet> weights, Request request, const Mapping& frame);

  // Brings in the frame's inputs and guards, and poisons the outputs and the workspace.
  void load(const Mapping& frame, uint8_t poison) const;
  void load_inputs(const Mapping& frame) const;
  void load_input_part(const Mapping& frame, const std::string& name, int64_t offset, int64_t bytes) const;
  void poison(uint8_t value) const;

  // From here on launch() replays a graph.
  void capture();
  // Queues the work without waiting for it.
  void launch() const;
  // The same, never as a graph, and with `on_mark` called for each moecheck_mark().
  void launch_marked(const std::function<void(const char*)>& on_mark) const;
  const Buffer& out() const;
  bool is_captured() const { return graph_.has_value(); }

  // Waits, copies the buffers back to the frame, and gives the fields of the reply.
  Params finish(const Mapping& frame, bool check_weights) const;

 private:
  void allocate_workspace();
  Spans poison_spans(uint8_t value) const;
  void enqueue(const moecheck_call* call) const;
  void launch_eagerly(const moecheck_call* call) const;

  const Plugin* plugin_;
  std::shared_ptr<const WeightSet> weights_;
  Request request_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
  std::optional<Buffer> workspace_;
  AbiCall abi_;
  std::optional<DeviceHandle> graph_;
};

}  // namespace moecheck
