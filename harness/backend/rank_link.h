#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/backend/protocol/files.h"
#include "reports/failure_causes.h"

namespace moecheck {

// A worker's place among the ranks of a collective backend. Each rank is driven by a thread of its own.
class RankLink {
 public:
  virtual ~RankLink() = default;

  virtual int64_t rank() const = 0;

  // As ProcessGroup's, but the process lasts until all the ranks are ended, so that none fails for its loss.
  virtual void start(const std::vector<std::string>& command, const std::vector<std::string>& environment,
                     const Descriptor& output, const Descriptor& socket) = 0;
  virtual std::optional<cause::ProcessEnding> ending() = 0;
  // The connection to the process is closed.
  virtual void disconnect() = 0;
  // Has a process that hangs print where it is, if it can.
  virtual void probe() = 0;

  // Waits for every rank's value, and returns the largest. Throws CallFailed if a rank will bring none.
  virtual double largest(double value) = 0;
  // Throws CallFailed some time after another rank has failed, which this one may be waiting for.
  virtual void heed_others() = 0;
};

}  // namespace moecheck
