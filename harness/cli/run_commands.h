#pragma once

#include "harness/runs/run.h"

namespace moecheck {

ExitCode run_check(const RunRequest& options, Properties properties);
ExitCode run_bench(const RunRequest& options, const TimingOptions& timing);
// `tables` are glob patterns; none means all.
ExitCode run_certify(RunRequest options, const std::vector<std::string>& tables);
ExitCode run_identify(const RunRequest& options);

}  // namespace moecheck
