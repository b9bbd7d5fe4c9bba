#pragma once

#include <set>
#include <string>

namespace moecheck {

// The shared libraries that a plug-in brings in: itself, those that it links, and those that it opens later.
class LoadedLibraries {
 public:
  // Before the plug-in is loaded.
  LoadedLibraries();

  // A path on each line.
  std::string added_since_start() const;

 private:
  std::set<std::string> own_;
};

}  // namespace moecheck
