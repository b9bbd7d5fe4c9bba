// moecheck-worker serve PLUGIN          loads a backend and answers the harness
// moecheck-worker supervise COMMAND...  runs a worker of any kind, and lets nothing of it outlive the harness
#include <cstdio>
#include <exception>
#include <string>

#include "harness/backend/worker/server.h"
#include "harness/backend/worker/supervisor.h"

int main(int argc, char** argv) try {
  const std::string mode = argc >= 3 ? argv[1] : "";
  if (mode == "supervise") {
    moecheck::supervise(argv + 2);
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
