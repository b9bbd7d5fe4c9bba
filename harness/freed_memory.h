#pragma once

namespace moecheck {

// Lets the process keep at least so much memory that it has freed. glibc would give it back to the system,
// and each new use would wait for its pages.
void keep_freed_memory(double bytes);

}  // namespace moecheck
