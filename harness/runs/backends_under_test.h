// The backends of a run.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/backend/backend.h"
#include "harness/runs/run_log.h"
#include "harness/runs/selection.h"

namespace moecheck {

struct BackendChoice {
  std::vector<std::string> backends;  // as --backend takes them; empty: the built-in ones that can run here
  std::vector<std::string> tactics;   // "all", or names; empty: as the command prefers
  std::optional<double> timeout;
  std::optional<double> compile_timeout;
  int device = 0;
  int64_t ranks = 0;
  std::optional<int> threads;
  bool echo = false;
  bool reuses_buffers = true;
};

// Which of the tactics that a backend offers for each case are run.
enum class CaseTactics : uint8_t { None, First, All };

// A backend that started, and the tactics to run it with.
struct BackendUnderTest {
  std::unique_ptr<Backend> backend;
  std::vector<std::string> tactics;
  CaseTactics of_case = CaseTactics::None;  // in place of `tactics`

  // It asks the backend if need be. A case that is refused then gets `tactics`, whose result will say why.
  std::vector<std::string> tactics_for(const SelectedCase& selected) const;
};

BackendOptions backend_options(const BackendChoice& options);

// Refuses a mistyped backend, before anything is started or written.
void check_backend_names(const BackendChoice& options);

// Starts them, and enters them and their devices in the log, with the reason for any that cannot start.
std::vector<BackendUnderTest> start_backends(const BackendChoice& options, bool all_tactics_by_default,
                                             const std::shared_ptr<WeightCache>& weights, RunLog& log);

// Enters the device that the backend runs on now, if it is new to the run.
void enter_device(StoredRun& run, const BackendDescription& backend);

// Takes a name that is no plug-in, such as "reference", out of the list. Returns whether it was there.
bool take_backend(BackendChoice& options, std::string_view name);

}  // namespace moecheck
