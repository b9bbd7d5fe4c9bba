#pragma once

#include <string>

namespace moecheck {

// Answers the harness's requests for the plug-in at `path`, until the harness closes the socket.
void serve_plugin(const std::string& path);

}  // namespace moecheck
