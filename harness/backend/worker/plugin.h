#pragma once

#include <moecheck/backend.h>

#include <optional>
#include <string>

#include "harness/backend/protocol/messages.h"
#include "harness/backend/worker/device.h"

namespace moecheck {

// A loaded backend and, after open(), its instance. Members throw Refusal.
class Plugin {
 public:
  explicit Plugin(const std::string& path);
  ~Plugin();
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;

  Params describe() const;
  Params open(int device_index, bool reuses_buffers);
  Params accept(const Request& request) const;

  const moecheck_backend& functions() const { return functions_; }
  void* instance() const { return instance_; }
  const PluginDevice& device() const { return device_.value(); }

 private:
  moecheck_backend functions_{};
  void* instance_ = nullptr;
  bool is_open_ = false;
  std::optional<PluginDevice> device_;
};

}  // namespace moecheck
