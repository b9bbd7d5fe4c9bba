#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cases/case.h"
#include "reference/layer/profile.h"
#include "reference/routing/router.h"
#include "reports/outcome.h"

namespace moecheck {

// The tensor that failed. All three have its shape, with the first axis cut to `rows` when those are given.
struct Mismatch {
  std::string stage;
  const Format* format = &kF32;  // in which to show the values' bits
  Tensor expected;               // F32
  Tensor actual;                 // F32
  Tensor wrong;                  // U8: 1 where the element is at fault
  std::optional<std::vector<int64_t>> rows;
};

struct Judgement {
  Outcome outcome;  // Skipped: the data proves nothing about this backend
  std::optional<Mismatch> mismatch;

  double bound_used = 0;  // bounded: the largest share of its limit that any test used
  // When the quantizers are open: the legal variants that fit this case.
  std::vector<std::string> fitting_quantizers;
  std::vector<Judgement> ranks;  // of a collective case: each rank's own

  Status status() const { return outcome.status(); }
};

// What every verdict is given.
struct Submission {
  const Case& test_case;
  const TensorMap& outputs;  // the backend's results, and any stages
  const Profile& profile;    // as declared: whole, partial or all open
  // A layer's routing, already judged: the given one, or the backend's own.
  std::optional<Routing> routing;
  // The tokens to compare, ascending; all when absent.
  std::optional<std::vector<int64_t>> tokens;
  // The backend routes inside and shows nothing, so `routing` is the reference's, whose weights the backend's
  // may miss by this much, relatively.
  double weight_error = 0;
  // The architecture of the device, such as "sm_90", "gfx942" or "cpu". It says which matrix units a kernel
  // could have used; when it is empty or unknown, any.
  std::string arch;
};

}  // namespace moecheck
