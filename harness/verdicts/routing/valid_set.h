// Routing is judged as a valid set: where legal arithmetic could order two experts or groups either way,
// both choices pass. Slots may come in any order, and weights are matched by id.
#pragma once

#include <vector>

#include "harness/verdicts/judgement.h"

namespace moecheck {

// Judges "topk_ids" and "topk_weights" of `outputs`, and "logits" if it is there, for op `route` or a layer.
Judgement judge_routing(const Problem& problem, const Router& router, const TensorMap& outputs,
                        const Profile& profile);

// What a kernel that routes inside, and shows no ids, may have chosen.
class ValidRoutings {
 public:
  ValidRoutings(const Problem& problem, const Router& router, const Profile& profile);

  // The reference's choice for all tokens, with the bias as the profile declares it.
  const Routing& reference() const { return reference_; }
  // Whether the reference's is the only valid set.
  bool unique(int64_t token) const { return alternatives(token).size() == 1; }
  // Every valid set, the reference's first, each as one row of a Routing with the reference's weights. Empty
  // when they are too many to try or the token's logits are not finite: such a token cannot be compared.
  const std::vector<Routing>& alternatives(int64_t token) const { return tokens_.at(token).sets; }
  // The relative error that a legal weight may have, before any rounding to the layer's dtype.
  double weight_error(int64_t token) const { return tokens_.at(token).weight_error; }

 private:
  struct Token {
    std::vector<Routing> sets;
    double weight_error = 0;
  };
  Routing reference_;
  std::vector<Token> tokens_;
};

}  // namespace moecheck
