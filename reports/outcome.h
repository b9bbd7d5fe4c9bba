#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moecheck {

enum class Status : uint8_t { Pass, Fail, Crash, Timeout, Unsupported, Skipped };

// What a status rests on.
enum class Verdict : uint8_t { BitExact, Lattice, Bounded, ValidSet, Property };

constexpr std::array<Status, 6> all_values(Status /*any*/) {
  return {Status::Pass, Status::Fail, Status::Crash, Status::Timeout, Status::Unsupported, Status::Skipped};
}
constexpr std::array<Verdict, 5> all_values(Verdict /*any*/) {
  return {Verdict::BitExact, Verdict::Lattice, Verdict::Bounded, Verdict::ValidSet, Verdict::Property};
}

std::string_view name_of(Status status);
std::string_view name_of(Verdict verdict);

constexpr bool is_failure(Status status) {
  return status == Status::Fail || status == Status::Crash || status == Status::Timeout;
}

}  // namespace moecheck
