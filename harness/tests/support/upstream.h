// Which faults other libraries' tests would catch.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "backends/faulty/fault.h"
#include "harness/tests/support/upstream_rules.h"

namespace moecheck {

// Unexercised: none of the tests' inputs makes the fault change a bit. Tolerated: some do, and all pass.
enum class Reach : uint8_t { Unexercised, Tolerated, Caught };
inline constexpr EnumNames<Reach, 3> kReachNames{"reach", {"unexercised", "tolerated", "caught"}};

using UpstreamFindings = std::array<Reach, kLibraryNames.names.size()>;

// One for each fault.
std::vector<UpstreamFindings> try_upstream_tests(const std::vector<const faulty::Fault*>& faults);

}  // namespace moecheck
