#include "harness/verdicts/compare.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

#include "reference/formats/convert.h"

namespace moecheck {

bool same_bits(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) || (std::isnan(a) && std::isnan(b));
}

Tensor decoded(const Format& format, const Tensor& codes) {
  if (&format == &kF32) return codes;
  Shape shape = codes.shape();
  if (format.packed()) shape.back() *= 2;
  return f32_tensor(std::move(shape), decode_all(format, codes));
}

Tensor compared_rows(const Submission& submission, const Tensor& output) {
  return submission.tokens ? output.gather(*submission.tokens) : output;
}

std::vector<int64_t> compared_tokens(const Submission& submission, int64_t count) {
  if (submission.tokens) return *submission.tokens;
  return count_up(count);
}

std::optional<Mismatch> compare_bits(const Comparison& comparison) {
  if (comparison.expected.shape() != comparison.actual.shape()) {
    throw std::logic_error(fmt::format("{} has shape {}, not {}", comparison.stage,
                                       to_string(comparison.actual.shape()),
                                       to_string(comparison.expected.shape())));
  }
  const auto expected = comparison.expected.values<float>();
  const auto actual = comparison.actual.values<float>();
  const size_t runs = std::max<size_t>(comparison.counted.size(), 1);
  const size_t length = expected.size() / runs;
  std::vector<uint8_t> wrong(expected.size());
  for (size_t run = 0; run < runs; ++run) {
    if (!comparison.counted.empty() && comparison.counted[run] == 0) continue;
    for (size_t i = run * length; i < (run + 1) * length; ++i) wrong[i] = !same_bits(expected[i], actual[i]);
  }
  return mismatch_at(comparison, wrong);
}

std::optional<Mismatch> mismatch_at(const Comparison& comparison, const std::vector<uint8_t>& wrong) {
  if (std::ranges::find(wrong, 1) == wrong.end()) return std::nullopt;
  return Mismatch{comparison.stage,
                  comparison.format,
                  comparison.expected,
                  comparison.actual,
                  Tensor::from_values(DType::U8, comparison.expected.shape(), wrong),
                  comparison.rows};
}

int64_t count_wrong(const Mismatch& mismatch) {
  return std::ranges::count(mismatch.wrong.values<uint8_t>(), 1);
}

Judgement passed(Verdict verdict, const Evidence& evidence) {
  if (!evidence.is_too_loose()) return {Passed(verdict, evidence)};
  return {Skipped{fmt::format("the bound is over {:.0f}% of the output, so a wrong result could pass too",
                              100 * kWidestBound),
                  evidence}};
}

Judgement failed(const cause::FailedTest& test, Mismatch mismatch, const Evidence& evidence) {
  return failed({.kind = FailureKind::WrongValues, .cause = test, .verdict = test.verdict},
                std::move(mismatch), evidence);
}

Judgement failed(Failure failure, Mismatch mismatch, const Evidence& evidence) {
  failure.stage = mismatch.stage;
  return {Failed{std::move(failure), evidence}, std::move(mismatch)};
}

Judgement without_signal(const Evidence& evidence) {
  return {Skipped{evidence.bound_width
                      ? fmt::format("the bound is {:.3g} times the output, so zeros would pass too",
                                    *evidence.bound_width)
                      : "every expected output is zero or may not be finite, so agreeing proves nothing",
                  evidence}};
}

bool has_signal(std::span<const float> values) {
  return std::ranges::any_of(values, [](float value) { return value != 0 && std::isfinite(value); });
}

}  // namespace moecheck
