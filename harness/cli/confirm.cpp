#include "harness/cli/confirm.h"

#include <unistd.h>

#include <cerrno>

#include "harness/backend/locate.h"
#include "reference/core/error.h"

namespace moecheck {

void run_confirm(std::span<char*> arguments) {
  const std::filesystem::path program = runtime_dir() / "moecheck-confirm";
  execv(program.c_str(), arguments.data());
  const std::string cause = std::generic_category().message(errno);
  refuse("cannot run {}: {}. It is built only where nvcc is found", program.string(), cause);
}

}  // namespace moecheck
