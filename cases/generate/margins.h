// Logits whose choice of experts is the same for every legal router.
#pragma once

#include "cases/generate/case_line.h"

namespace moecheck {

// A choice is clear when it survives casts of the logits, the scores and their sums with the bias to bf16.
// With bias=offset it need not survive the last, since telling such a cast is the point of that bias.
class Margins {
 public:
  Margins(const CaseLine& line, std::vector<float> bias);

  bool clear(std::span<const float> logits) const { return !nearest_contest(logits); }
  // Makes the logits exact in 16 bits, and moves close rivals apart until the choice is clear.
  void separate(std::span<float> logits) const;

 private:
  // The experts that only just win a place, and those that only just miss it.
  struct Contest {
    std::vector<int64_t> winners;
    std::vector<int64_t> losers;
  };
  std::optional<Contest> nearest_contest(std::span<const float> logits) const;

  Router router_;
  std::vector<float> bias_;
  bool hashed_;
  double sum_error_;    // of a score plus its bias, relatively
  double logit_error_;  // relatively
};

}  // namespace moecheck
