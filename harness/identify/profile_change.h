#pragma once

#include <string>

#include "reference/layer/profile.h"

namespace moecheck {

// The fields in which `other` differs, as "key=value ...". A rounding point is "+name" or "-name".
std::string describe_change(const Profile& profile, const Profile& other);

}  // namespace moecheck
