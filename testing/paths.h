// Where tests find things, and where they may write.
#pragma once

#include <filesystem>

namespace moecheck::testing {

std::filesystem::path source_dir();
std::filesystem::path build_dir();

// The recorded test vectors: $MOECHECK_VECTORS, else ../shared/vectors beside the checkout.
std::filesystem::path vectors_dir();

// An empty folder that is removed with its contents on destruction.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace moecheck::testing

#define SKIP_WITHOUT_VECTORS()                                            \
  if (!std::filesystem::is_directory(::moecheck::testing::vectors_dir())) \
  GTEST_SKIP() << "no test vectors in " << ::moecheck::testing::vectors_dir() << "; set MOECHECK_VECTORS"
