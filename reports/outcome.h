#pragma once

#include <cstdint>
#include <string_view>

namespace moecheck {

enum class Status : uint8_t { Pass, Fail, Crash, Timeout, Unsupported, Skipped };

// What a status rests on.
enum class Verdict : uint8_t { BitExact, Lattice, Bounded, ValidSet, Property };

std::string_view name_of(Status status);
std::string_view name_of(Verdict verdict);

constexpr bool is_failure(Status status) {
  return status == Status::Fail || status == Status::Crash || status == Status::Timeout;
}

}  // namespace moecheck
