#pragma once

#include <optional>
#include <string>

#include "reference/ops/problem.h"

namespace moecheck {

// What to compute, with its inputs in hand.
struct Case {
  // The case's identity in results: a generated case's canonical line, or a recorded one's path and options.
  std::string line;
  // Equal for cases whose weights are the same bytes, so that they are made, sent and prepared once.
  std::string weights_id;
  Problem problem;

  bool lattice = false;        // the data is made so that no legal kernel rounds
  bool probe = false;          // the weights are so sparse that each output has only a few legal values
  bool may_weigh_act = false;  // a kernel need not declare that it has the router weight on h
  int64_t row_padding = 0;     // elements between the rows of x and logits, as a backend gets them
  std::optional<int64_t> sampled_rows;  // the reference may compare only about so many tokens
  TensorMap recorded;                   // outputs that a file holds; never given to a backend
};

}  // namespace moecheck
