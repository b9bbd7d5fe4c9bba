#include "harness/backend/available_memory.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "harness/backend/call_failed.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
constexpr int64_t kNotWorthAsking = int64_t{16} << 20;
constexpr int64_t kReserve = int64_t{256} << 20;

// The number after the word `key`, or the file's first if `key` is empty.
std::optional<int64_t> read_number(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct ControlFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* inactive_cache;
  const char* active_cache;
};
constexpr ControlFiles kVersion1{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                                 "total_inactive_file", "total_active_file"};
constexpr ControlFiles kVersion2{"sys/fs/cgroup", "memory.max", "memory.current", "inactive_file",
                                 "active_file"};

// A group is also bound by the limits of the groups above it.
int64_t room_in_group(const fs::path& root, const ControlFiles& files, fs::path group) {
  int64_t room = kUnlimited;
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group;
    if (const std::optional<int64_t> limit = read_number(folder / files.limit)) {
      const int64_t cache = read_number(folder / "memory.stat", files.inactive_cache).value_or(0) +
                            read_number(folder / "memory.stat", files.active_cache).value_or(0);
      const int64_t used = read_number(folder / files.usage).value_or(0) - cache;
      room = std::min(room, *limit - std::max<int64_t>(used, 0));
    }
    if (group.empty()) return room;
  }
}

// As set by `ulimit -v` and `ulimit -d`. `usage` is what the process's status calls that memory.
int64_t room_under_limit(const fs::path& root, int resource, std::string_view usage) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur >= static_cast<rlim_t>(kUnlimited))
    return kUnlimited;
  return static_cast<int64_t>(limit.rlim_cur) -
         1024 * read_number(root / "proc/self/status", usage).value_or(0);
}

}  // namespace

int64_t available_memory(const fs::path& root) {
  const std::optional<int64_t> kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  int64_t room = kibibytes ? *kibibytes * 1024 : kUnlimited;
  room = std::min(
      {room, room_under_limit(root, RLIMIT_AS, "VmSize:"), room_under_limit(root, RLIMIT_DATA, "VmData:")});
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version2 = line.starts_with("0::");
    const size_t slash = line.find('/');
    if (slash == std::string::npos || (!version2 && line.find(":memory:") == std::string::npos)) continue;
    room = std::min(room, room_in_group(root, version2 ? kVersion2 : kVersion1,
                                        fs::path(line.substr(slash)).relative_path()));
  }
  return std::max<int64_t>(room, 0);
}

bool fits_in_memory(int64_t bytes) {
  return bytes <= kNotWorthAsking || bytes <= available_memory() - kReserve;
}

void require_memory(int64_t bytes, std::string_view what) {
  if (fits_in_memory(bytes)) return;
  throw CallFailed(Skipped{fmt::format("{} need {:.1f} GB of memory, and {:.1f} GB is free", what,
                                       1e-9 * bytes, 1e-9 * available_memory())});
}

}  // namespace moecheck
