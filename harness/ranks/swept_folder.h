#pragma once

#include <sys/types.h>

#include <filesystem>

#include "harness/backend/protocol/files.h"

namespace moecheck {

// A private temporary folder that goes with this object, or with this process however it dies.
class SweptFolder {
 public:
  // Throws CallFailed.
  SweptFolder();
  ~SweptFolder();
  SweptFolder(const SweptFolder&) = delete;
  SweptFolder& operator=(const SweptFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  pid_t sweeper_ = 0;
  Descriptor lifeline_;  // the sweeper removes the folder when this closes
};

}  // namespace moecheck
