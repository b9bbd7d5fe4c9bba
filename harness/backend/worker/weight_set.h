#pragma once

#include <memory>
#include <vector>

#include "harness/backend/worker/buffer.h"
#include "harness/backend/worker/plugin.h"

namespace moecheck {

// One set of weights on the device, and what the backend's prepare() made of them.
class WeightSet {
 public:
  WeightSet(const Plugin& plugin, const Request& request, const Descriptor& file);

  // Writes other weights of the same shapes over these.
  void reload(const Request& request, const Descriptor& file);

  const Params& params() const { return params_; }
  void* prepared() const { return prepared_.get(); }
  std::vector<moecheck_tensor> tensors() const;
  // "changed" and "changed_offset" for the first byte that is not as it was loaded.
  Params changes(bool guards_only) const;
  void expect_guards(Spans& spans) const;

 private:
  void load(const Descriptor& file) const;

  const Plugin* plugin_;
  Params params_;
  std::unique_ptr<Mapping> original_;
  std::vector<Buffer> buffers_;
  DeviceHandle prepared_;  // last, so that it is released while the buffers are still there
};

}  // namespace moecheck
