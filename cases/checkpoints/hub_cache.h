// Models in the Hugging Face cache. Nothing here downloads; the messages say how to.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace moecheck {

// Whether `name` has the form OWNER/NAME, and is not a file's.
bool is_hub_name(const std::string& name);
// The folder with the model's config.json. If the cache has none, the refusal ends with `advice`.
std::filesystem::path cached_snapshot(const std::string& name, std::string_view advice);
// "hf download OWNER/NAME --revision COMMIT" for a snapshot in a cache, and nothing for another folder.
std::optional<std::string> download_command(const std::filesystem::path& snapshot);

}  // namespace moecheck
