// The exact comparison that the verdicts share.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "harness/verdicts/judgement.h"

namespace moecheck {

// True if both have the same bits, or both are NaN. So +0 and -0 differ.
bool same_bits(float a, float b);

// A tensor of codes in `format` as F32 values. A packed format doubles the last axis.
Tensor decoded(const Format& format, const Tensor& codes);

// The backend's output of that name, with its first axis cut to the submission's tokens.
Tensor compared_rows(const Submission& submission, const Tensor& output);
// The submission's tokens, or all `count` of them.
std::vector<int64_t> compared_tokens(const Submission& submission, int64_t count);

// Two F32 tensors of one shape.
struct Comparison {
  std::string stage;
  const Format* format = &kF32;
  Tensor expected;
  Tensor actual;
  std::optional<std::vector<int64_t>> rows;  // what the first axis stands for, if not 0, 1, ...
  // One flag for each of so many equal runs of elements; a run whose flag is 0 is left out. Empty: none is.
  std::vector<uint8_t> counted;
};

// Returns nothing when every counted element has the same bits.
std::optional<Mismatch> compare_bits(const Comparison& comparison);
// Returns nothing when no flag of `wrong`, which has one for each element, is set.
std::optional<Mismatch> mismatch_at(const Comparison& comparison, const std::vector<uint8_t>& wrong);

int64_t count_wrong(const Mismatch& mismatch);

// Skipped if the bound is too wide to prove anything.
Judgement passed(Verdict verdict, const Evidence& evidence);
Judgement failed(const cause::FailedTest& test, Mismatch mismatch, const Evidence& evidence);
Judgement failed(Failure failure, Mismatch mismatch, const Evidence& evidence);
// Skipped, since zeros would have passed.
Judgement without_signal(const Evidence& evidence);

// Whether some value is finite and not zero: without one, a kernel that computes nothing would agree.
bool has_signal(std::span<const float> values);

}  // namespace moecheck
