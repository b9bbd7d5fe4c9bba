#pragma once

#include <optional>
#include <string>

#include "reference/layer/profile.h"
#include "reference/ops/problem.h"

namespace moecheck {

// The profile that a backend is held to: the one that the user pinned, or else the one that it declares.
class ProfileChoice {
 public:
  ProfileChoice() = default;
  // A named profile or a JSON file; empty pins nothing. Refuses one that it cannot read.
  explicit ProfileChoice(std::string name_or_path);
  explicit ProfileChoice(Profile profile) : from_file_(std::move(profile)) {}

  // As --profile took it.
  const std::string& argument() const { return argument_; }
  bool pinned() const { return from_file_ || !argument_.empty(); }

  // Nothing when the pinned profile does not cover the problem's scheme. Refuses a malformed declaration.
  std::optional<Profile> resolve(const Params& declared, const Problem& problem) const;

 private:
  std::string argument_;
  std::optional<Profile> from_file_;
};

}  // namespace moecheck
