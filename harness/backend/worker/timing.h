#pragma once

#include "harness/backend/worker/call.h"
#include "harness/backend/worker/drift_watch.h"
#include "harness/backend/worker/start_line.h"

namespace moecheck {

// Serves the requests from "begin_timing" to "end_timing".
class TimedCall {
 public:
  TimedCall(const Plugin& plugin, std::shared_ptr<const WeightSet> weights, const Request& request,
            const Descriptor& file);

  Params setup() const;
  Reply sample(const Params& options);
  Reply sample_stages();
  Params finish() const;
  Reply drift() const { return watch_.value().report(frame_); }

 private:
  void prepare_sample() const;

  const PluginDevice* device_;
  Params options_;
  bool graph_;
  bool cold_cache_;
  Mapping frame_;
  Call call_;
  std::optional<DriftWatch> watch_;
  StartLine start_line_;
  std::vector<DeviceHandle> events_;  // kept, since making one takes longer than recording it
};

}  // namespace moecheck
