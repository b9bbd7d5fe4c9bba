// A backend as identify() sees it.
#pragma once

#include <stdexcept>

#include "harness/backend/backend.h"
#include "harness/identify/identify.h"

namespace moecheck {

// The backend did not complete a call.
struct ProbeFailed : std::runtime_error {
  explicit ProbeFailed(const Completion& completion)
      : std::runtime_error(completion.message()),
        status(completion.setback->status()),
        returned_error(completion.returned_error) {}
  Status status;
  bool returned_error;
};

// Throws ProbeFailed. `declared` is as in IdentifyOptions. With `full_size`, no probe is smaller than the
// layer.
Identification identify_backend(Backend& backend, const std::string& tactic, const CaseLine& line,
                                const std::optional<Profile>& declared = {}, bool full_size = false);

}  // namespace moecheck
