// moecheck-worker serve PLUGIN   loads a backend and answers the harness
// moecheck-worker watch GROUP    kills a worker's process group once stdin closes, as when the harness dies
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <exception>
#include <string>

#include "harness/worker/plugin/server.h"

namespace {

void kill_when_orphaned(pid_t group) {
  char byte = 0;
  while (read(STDIN_FILENO, &byte, 1) < 0 && errno == EINTR) {
  }
  if (group > 1) kill(-group, SIGKILL);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string mode = argc == 3 ? argv[1] : "";
  if (mode == "watch") {
    kill_when_orphaned(std::stoi(argv[2]));
  } else if (mode == "serve") {
    // What a backend printed must be out before it crashes.
    setvbuf(stdout, nullptr, _IOLBF, 0);
    moecheck::serve_plugin(argv[2]);
  } else {
    std::fputs("moecheck-worker is started by moecheck, not by hand\n", stderr);
    return 2;
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "moecheck-worker: %s\n", error.what());
  return 1;
}
