// The parsers that are fuzzed. ci/fuzz runs them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/core/error.h"

namespace moecheck {

using Seeds = std::vector<std::string>;

struct FuzzTarget {
  std::string_view name;
  // Any exception that leaves it is a finding.
  void (*run)(std::string_view input);
  // Written by today's code, so that they keep up with the formats.
  Seeds (*seeds)();
};

std::vector<FuzzTarget> text_targets();
std::vector<FuzzTarget> tensor_targets();
std::vector<FuzzTarget> run_targets();

// What `read` gives; nothing if it refuses its input, as it may.
template <typename Read>
auto unless_refused(const Read& read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const InputError&) {
    return std::nullopt;
  }
}

void require(bool holds, const char* claim);

// A file in memory that holds `bytes` until the next call.
std::filesystem::path as_file(std::string_view bytes);
// The contents of the compatibility samples whose names start so.
Seeds stored_samples(std::string_view prefix);

}  // namespace moecheck
