#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "harness/backend/protocol/files.h"
#include "reports/failure_causes.h"

namespace moecheck {

// A worker and all that it starts. They end with this object, or with this process however it dies.
class ProcessGroup {
 public:
  // `output` becomes its stdout and stderr, and `socket` kWorkerSocket. Throws CallFailed.
  ProcessGroup(const std::vector<std::string>& command, const std::vector<std::string>& environment,
               const Descriptor& output, const Descriptor& socket);
  ~ProcessGroup();
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;

  // Nothing while it runs.
  std::optional<cause::ProcessEnding> ending() const;
  // Its process id, for as long as it runs; 0 if the supervisor never told.
  pid_t worker() const { return worker_; }

 private:
  void end();

  pid_t supervisor_ = 0;
  pid_t worker_ = 0;
  Descriptor lifeline_;  // its stdin: see plugin/supervisor.h
};

struct Pipe {
  Descriptor read_end;
  Descriptor write_end;
};

Pipe create_pipe();
// As exec takes them. They point into `words`.
std::vector<char*> c_strings(const std::vector<std::string>& words);

}  // namespace moecheck
