// The profiles that a correct kernel may have. Outside them, being bit-exact would excuse any fault.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/layer/profile.h"
#include "reference/ops/problem.h"

namespace moecheck {

struct Legality {
  std::optional<std::string> objection;  // why no correct kernel has this profile
  // What is legal only because it is declared, for the result to name: "split-K with 16-bit adds".
  std::vector<std::string> extras;
};

// Says whether a profile is legal, for any op. `arch` is as in Submission.
Legality check_legal(const Profile& profile, const Problem& problem, std::string_view arch = "");

// What a backend that computes by `profile` must declare: its extras, with every other field open.
Profile required_declaration(const Profile& profile, const Problem& problem, std::string_view arch = "");

// False if the profile rounds even values of a few bits, on which lattices and probes rest.
bool keeps_short_values(const Profile& profile, const Activation& activation);

bool is_known_architecture(std::string_view arch);
// Whether the unit is less exact than what a kernel there may use undeclared.
bool must_be_declared(const MatrixUnit& unit, const Scheme& scheme, std::string_view arch);
// Whether its errors all go toward minus infinity.
bool rounds_down(const MatrixUnit& unit);
// Whether kernels on that architecture can use the unit. On an unknown one they can use any.
bool is_on_device(const MatrixUnit& unit, std::string_view arch);
// A known architecture that has the unit.
std::string device_with(const MatrixUnit& unit);
// The fraction bits that the unit's sums keep, up to fp32's.
int fraction_bits(const MatrixUnit& unit);

}  // namespace moecheck
