#pragma once

#include <map>
#include <set>
#include <string>

namespace moecheck {

// The shared libraries that a plug-in brings in: itself, those that it links, and those that it opens later.
class LoadedLibraries {
 public:
  // Before the plug-in is loaded.
  LoadedLibraries();

  // A path on each line.
  std::string added_since_start();

 private:
  std::set<std::string> own_;
  std::map<std::string, std::string> real_paths_;
};

}  // namespace moecheck
