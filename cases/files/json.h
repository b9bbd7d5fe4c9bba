// JSON files, and parameters as JSON.
#pragma once

#include <filesystem>

#include "json/reader.h"
#include "reference/core/params.h"

namespace moecheck {

Json read_json_file(const std::filesystem::path& path);

// Flattens an object. Nested objects become dotted keys, lists become text with commas, and nulls are
// dropped.
Params params_from_json(const Json& object);
// Returns only the members that are neither objects, lists nor null.
Params scalar_members(const Json& object);
Params params_from_json_text(std::string_view text, std::string_view source = "JSON");
Params read_params_file(const std::filesystem::path& path);

// One flat object, which reads back as the same Params.
Json json_of(const Params& params);
std::string to_json_text(const Params& params, bool indented = false);

}  // namespace moecheck
