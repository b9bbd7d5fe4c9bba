#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// Judges a part of a layer that is run alone, other than the router: bit for bit where the profile or the
// data fixes the bits, and otherwise within what legal arithmetic allows. All rows are compared.
Judgement judge_op(const Submission& submission);

// These each judge one op.
Judgement judge_quantize(const Submission& submission);
Judgement judge_align(const Submission& submission);
Judgement judge_activation_quantize(const Submission& submission);
Judgement judge_combine(const Submission& submission);

}  // namespace moecheck
