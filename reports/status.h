#pragma once

#include <cstdint>

#include "reports/stored_names.h"

namespace moecheck {

enum class Status : uint8_t { Pass, Fail, Crash, Timeout, Unsupported, Skipped };
constexpr auto stored_names(Status /*any*/) {
  return name_list("pass", "fail", "crash", "timeout", "unsupported", "skipped");
}

// What a status rests on.
enum class Verdict : uint8_t { BitExact, Lattice, Probe, Bounded, ValidSet, Property };
constexpr auto stored_names(Verdict /*any*/) {
  return name_list("bit-exact", "lattice", "probe", "bounded", "valid-set", "property");
}

constexpr bool is_failure(Status status) {
  return status == Status::Fail || status == Status::Crash || status == Status::Timeout;
}

}  // namespace moecheck
