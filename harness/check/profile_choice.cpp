#include "harness/check/profile_choice.h"

#include <filesystem>

#include "cases/files/about_file.h"
#include "cases/files/json.h"
#include "reference/core/error.h"
#include "reference/layer/named_profiles.h"

namespace moecheck {
namespace {

bool fits(const Profile& profile, const Problem& problem) {
  const std::optional<Scheme> scheme = scheme_of(problem);
  // A GEMM that is left open may run on any unit.
  return !scheme || ((profile.is_open(ProfileField::Gemm1) || accepts(profile.gemm1, *scheme)) &&
                     (profile.is_open(ProfileField::Gemm2) || accepts(profile.gemm2, *scheme)));
}

}  // namespace

ProfileChoice::ProfileChoice(std::string name_or_path) : argument_(std::move(name_or_path)) {
  if (argument_.empty() || is_named_profile(argument_)) return;
  std::error_code unusable;
  if (!argument_.ends_with(".json") && !std::filesystem::exists(argument_, unusable)) {
    find_by_name(named_profiles(), argument_, "profile");
  }
  Params fields = read_params_file(argument_);
  if (!fields.has("name")) fields.set("name", std::filesystem::path(argument_).stem().string());
  from_file_ = about_file(argument_, [&] { return profile_from_params(fields); });
}

std::optional<Profile> ProfileChoice::resolve(const Params& declared, const Problem& problem) const {
  if (from_file_) return fits(*from_file_, problem) ? from_file_ : std::nullopt;
  return pinned() ? named_profile(argument_, problem) : declared_profile(declared, problem);
}

}  // namespace moecheck
