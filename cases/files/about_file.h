#pragma once

#include <filesystem>

#include "reference/core/error.h"

namespace moecheck {

// Calls `body`, and puts the path in front of any refusal that does not start with it already.
template <typename Body>
auto about_file(const std::filesystem::path& path, const Body& body) {
  try {
    return body();
  } catch (const InputError& error) {
    if (std::string_view(error.what()).starts_with(path.native())) throw;
    refuse("{}: {}", path.native(), error.what());
  }
}

}  // namespace moecheck
