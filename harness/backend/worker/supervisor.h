#pragma once

namespace moecheck {

// Runs a worker as its child, and adopts whatever that leaves behind, even in a session of its own. Kills
// them all once stdin closes, as it does when the harness ends in any way.
//
// stdin is a socket, on which it sends two ints: the worker's process id, or minus the errno of starting
// `command`, and later the worker's wait status.
void supervise(char** command);

}  // namespace moecheck
