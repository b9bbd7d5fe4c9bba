#include "harness/identify/profile_change.h"

#include "reference/layer/gemm_fields.h"

namespace moecheck {
namespace {

// Returns the profile's fields, with each GEMM's under its own prefix, and without the rounding points.
Params::Entries comparable_fields(Profile profile) {
  profile.round.clear();
  Params params = to_params(profile);
  for (const std::string_view key : kGemmKeys) params.erase(key);
  params.merge(gemm_params(profile.gemm1, false), "gemm1.");
  params.merge(gemm_params(profile.gemm2, false), "gemm2.");
  return params.entries();
}

}  // namespace

std::string describe_change(const Profile& profile, const Profile& other) {
  const Params::Entries before = comparable_fields(profile);
  const Params::Entries after = comparable_fields(other);
  std::vector<std::string> changes;
  for (const auto& [key, value] : after) {
    if (!before.contains(key) || before.at(key) != value) changes.push_back(key + "=" + to_string(value));
  }
  for (const auto& [key, value] : before) {
    if (!after.contains(key)) changes.push_back("no " + key);
  }
  std::vector<std::string> points;
  for (size_t i = 0; i < kRoundingPointNames.names.size(); ++i) {
    const auto point = static_cast<RoundingPoint>(i);
    if (profile.rounds(point) != other.rounds(point))
      points.push_back((other.rounds(point) ? "+" : "-") + kRoundingPointNames.name(point));
  }
  if (!points.empty()) changes.push_back("round=" + join(points));
  return join(changes, " ");
}

}  // namespace moecheck
