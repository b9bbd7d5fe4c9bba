#pragma once

#include <memory>

#include "harness/backend/protocol/files.h"

namespace moecheck {

// The memory file of a call, mapped.
struct FrameFile {
  FrameFile(int64_t bytes, bool kept);

  int64_t capacity;
  bool is_kept;  // for later calls
  Descriptor descriptor;
  Mapping mapping;
};

// Gives one worker the same file for call after call, since new pages cost more than all else in a small
// call.
class FrameFiles {
 public:
  // Of at least that size, with whatever the last call left in it.
  std::shared_ptr<const FrameFile> get(int64_t bytes);
  void drop() { kept_.reset(); }

 private:
  std::shared_ptr<const FrameFile> kept_;
  int calls_too_small_ = 0;  // in a row
};

}  // namespace moecheck
