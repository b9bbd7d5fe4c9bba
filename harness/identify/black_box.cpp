#include "harness/identify/black_box.h"

#include "harness/backend/limits.h"

namespace moecheck {

Identification identify_backend(Backend& backend, const std::string& tactic, const CaseLine& line,
                                const std::optional<Profile>& declared, bool full_size) {
  const BlackBox box = [&](const Case& test) {
    const RunResult run = backend.run(test, tactic, {});
    if (!run.ok()) throw ProbeFailed(run);
    return require_tensor(run.outputs, "out").clone();
  };
  const std::string arch = backend.description().device.arch;
  try {
    if (!full_size) return identify(box, line, {multiples_of(backend.description()), arch, declared});
  } catch (const ProbeFailed& failure) {
    if (failure.status != Status::Unsupported) throw;
  }
  // A kernel that was built for one shape takes no smaller probes.
  return identify(box, line, {{line.hidden, line.intermediate}, arch, declared});
}

}  // namespace moecheck
