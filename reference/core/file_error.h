#pragma once

#include "reference/core/error.h"

namespace moecheck {

// A refusal that names its file.
class FileError : public InputError {
 public:
  FileError(std::string file, const std::string& message) : InputError(message), file_(std::move(file)) {}
  const std::string& file() const { return file_; }

 private:
  std::string file_;
};

template <typename... Args>
[[noreturn]] void refuse_file(const std::string& file, fmt::format_string<Args...> cause, Args&&... args) {
  throw FileError(file, file + ": " + fmt::format(cause, std::forward<Args>(args)...));
}

}  // namespace moecheck
