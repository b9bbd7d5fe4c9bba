#include "testing/paths.h"

#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

namespace moecheck::testing {

namespace fs = std::filesystem;

fs::path source_dir() { return MOECHECK_SOURCE_DIR; }
fs::path build_dir() { return MOECHECK_BUILD_DIR; }

fs::path vectors_dir() {
  const char* chosen = std::getenv("MOECHECK_VECTORS");
  return chosen != nullptr ? fs::path(chosen) : source_dir().parent_path() / "shared" / "vectors";
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = (fs::temp_directory_path() / "moecheck-test-XXXXXX").string();
  if (mkdtemp(pattern.data()) == nullptr) throw std::system_error(errno, std::generic_category(), pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace moecheck::testing
