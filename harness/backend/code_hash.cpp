#include "harness/backend/code_hash.h"

#define XXH_INLINE_ALL
#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <set>

#include "cases/files/atomic_file.h"
#include "reference/core/error.h"
#include "reports/stored_names.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

// A package may hold logs and run folders too, which change without changing the kernel.
constexpr auto kCodeExtensions = name_list(".py", ".so", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh",
                                           ".hip", ".cubin", ".ptx", ".hsaco", ".co");

std::set<fs::path> code_files(const fs::path& path) {
  if (!is_directory(path)) return {path};
  std::set<fs::path> files;
  for (auto entry = fs::recursive_directory_iterator(path, fs::directory_options::skip_permission_denied);
       entry != fs::end(entry); ++entry) {
    if (entry->path().filename().native().starts_with('.')) entry.disable_recursion_pending();
    if (entry->is_regular_file() &&
        std::ranges::count(kCodeExtensions, entry->path().extension().native()) > 0)
      files.insert(entry->path());
  }
  return files;
}

}  // namespace

std::string code_hash(const fs::path& path) {
  try {
    if (!is_directory(path) && !is_regular_file(path)) return "";
    uint64_t hash = 0;
    for (const fs::path& file : code_files(path)) {
      const std::string name = file.lexically_relative(path);
      hash = XXH3_64bits_withSeed(name.data(), name.size(), hash);
      const Tensor contents = map_file(file);
      if (!contents.bytes().empty())
        hash = XXH3_64bits_withSeed(contents.bytes().data(), contents.bytes().size(), hash);
    }
    return fmt::format("{:016x}", hash);
  } catch (const fs::filesystem_error&) {
    return "";
  } catch (const InputError&) {
    return "";
  }
}

}  // namespace moecheck
