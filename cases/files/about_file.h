#pragma once

#include <filesystem>

#include "reference/core/file_error.h"

namespace moecheck {

// Calls `body`, and puts the path in front of any refusal that does not name it, or a file in it, already.
template <typename Body>
auto about_file(const std::filesystem::path& path, const Body& body) {
  try {
    return body();
  } catch (const InputError& error) {
    const auto* named = dynamic_cast<const FileError*>(&error);
    if (named != nullptr && named->file().starts_with(path.native())) throw;
    refuse_file(path.native(), "{}", error.what());
  }
}

}  // namespace moecheck
