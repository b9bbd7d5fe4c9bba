#include "harness/store/set_aside.h"

#include <fmt/core.h>

#include "reference/core/error.h"
#include "reports/text.h"

namespace moecheck {

void set_aside(const std::filesystem::path& file) {
  const std::filesystem::path earlier = file.parent_path() / "earlier";
  std::filesystem::path kept;
  try {
    if (!exists(file)) return;
    create_directories(earlier);
    for (int number = 1; kept.empty() || exists(kept); ++number)
      kept = earlier / fmt::format("{}-{}", number, file.filename().string());
    std::filesystem::rename(file, kept);
  } catch (const std::filesystem::filesystem_error& error) {
    refuse("cannot write to {}: {}", file.parent_path().string(), error.code().message());
  }
  fmt::print("The earlier {} is now {}\n", plain_text(file.filename().string()), plain_text(kept.string()));
}

}  // namespace moecheck
