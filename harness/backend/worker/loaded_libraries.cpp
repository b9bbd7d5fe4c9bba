#include "harness/backend/worker/loaded_libraries.h"

#include <link.h>

#include <filesystem>

namespace moecheck {
namespace {

std::set<std::string> all_libraries() {
  std::set<std::string> names;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        static_cast<std::set<std::string>*>(found)->insert(library->dlpi_name);
        return 0;
      },
      &names);
  return names;
}

}  // namespace

LoadedLibraries::LoadedLibraries() : own_(all_libraries()) {}

std::string LoadedLibraries::added_since_start() {
  std::string lines;
  for (const std::string& name : all_libraries()) {
    // A driver's real file has its version in its name, so hosts with other drivers are not taken for builds.
    std::error_code gone;
    if (own_.contains(name)) continue;
    const auto [known, is_new] = real_paths_.try_emplace(name);
    if (is_new) known->second = std::filesystem::canonical(name, gone).string();
    lines += known->second + "\n";
  }
  return lines;
}

}  // namespace moecheck
