#include "harness/version.h"

namespace moecheck {

std::string_view version() { return MOECHECK_VERSION; }

}  // namespace moecheck
