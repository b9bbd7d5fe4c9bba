#pragma once

#include "harness/verdicts/judgement.h"

namespace moecheck {

// Judges `quantize`, `gemm`, `activation` or `layout` run alone: bit for bit where the profile or the data
// fixes the bits, and otherwise within what legal arithmetic allows. All rows are compared.
Judgement judge_op(const Submission& submission);

// Its part for `quantize`.
Judgement judge_quantize(const Submission& submission);

}  // namespace moecheck
