// The profiles of known pipelines. One name may stand for several, by scheme and by case.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/layer/profile.h"
#include "reference/ops/problem.h"

namespace moecheck {

struct NamedProfileInfo {
  std::string name;
  std::string description;
  std::vector<std::string> schemes;
};

std::vector<NamedProfileInfo> named_profiles();
bool is_named_profile(const std::string& name);

// Returns nothing when that pipeline does not run the problem's scheme. Refuses an unknown name.
std::optional<Profile> named_profile(std::string_view name, const Problem& problem);

// The profile of these fields. Their "name" may be a known profile, which the others then change.
Profile declared_profile(const Params& declared, const Problem& problem);

}  // namespace moecheck
