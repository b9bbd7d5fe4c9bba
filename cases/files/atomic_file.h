// Whole files in and out. Failures are InputErrors that name the file and the cause.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "reference/core/tensor.h"

namespace moecheck {

inline constexpr size_t kLargestTextFile = 100'000'000;

// Readers see the old contents or the new, whatever happens meanwhile. The folder must exist.
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);
void write_file_atomically(const std::filesystem::path& path, std::span<const std::string_view> pieces);

// The file as UTF-8 with "\n" line ends. It may have a byte order mark, be UTF-16, or end lines with CR.
std::string read_text_file(const std::filesystem::path& path, size_t most_bytes = kLargestTextFile);

// A read-only U8 view of the file, so that only the pages that are touched get read.
Tensor map_file(const std::filesystem::path& path);

}  // namespace moecheck
