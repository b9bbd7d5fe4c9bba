#include "harness/verdicts/compare.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "reference/formats/convert.h"

namespace moecheck {
namespace {

Shape position_of(const Mismatch& mismatch, int64_t index) {
  Shape position = mismatch.wrong.shape();
  for (int axis = mismatch.wrong.rank() - 1; axis >= 0; --axis) {
    position[axis] = index % mismatch.wrong.dim(axis);
    index /= mismatch.wrong.dim(axis);
  }
  if (mismatch.rows && !position.empty()) position[0] = mismatch.rows->at(position[0]);
  return position;
}

std::string bits_and_value(const Format& format, float value) {
  return fmt::format("0x{:0{}x} ({})", encode(format, value), ceil_div(format.bits, 4), value);
}

}  // namespace

bool same_bits(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) || (std::isnan(a) && std::isnan(b));
}

Tensor decoded(const Format& format, const Tensor& codes) {
  if (&format == &kF32) return codes;
  Shape shape = codes.shape();
  if (format.packed()) shape.back() *= 2;
  return f32_tensor(std::move(shape), decode_all(format, codes));
}

Tensor compared_rows(const Evidence& evidence, const Tensor& output) {
  return evidence.tokens ? output.gather(*evidence.tokens) : output;
}

std::vector<int64_t> compared_tokens(const Evidence& evidence, int64_t count) {
  if (evidence.tokens) return *evidence.tokens;
  std::vector<int64_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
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

std::string describe(const Mismatch& mismatch) {
  const auto wrong = mismatch.wrong.values<uint8_t>();
  const int64_t first = std::ranges::find(wrong, 1) - wrong.begin();
  if (first == mismatch.wrong.size()) return mismatch.stage;
  return fmt::format("{}: {} of {} differ; at {} expected {}, got {}", mismatch.stage, count_wrong(mismatch),
                     wrong.size(), to_string(position_of(mismatch, first)),
                     bits_and_value(*mismatch.format, mismatch.expected.values<float>()[first]),
                     bits_and_value(*mismatch.format, mismatch.actual.values<float>()[first]));
}

void fail_with(Judgement& judgement, Mismatch mismatch, const std::string& reason) {
  judgement.status = Status::Fail;
  judgement.message = (reason.empty() ? "" : reason + "; ") + describe(mismatch);
  judgement.mismatch = std::move(mismatch);
}

void skip_for_no_signal(Judgement& judgement) {
  judgement.status = Status::Skipped;
  judgement.message = judgement.bound_width
                          ? fmt::format("the bound is {:.3g} times the output, so zeros would pass too",
                                        *judgement.bound_width)
                          : "every expected output is zero or may not be finite, so agreeing proves nothing";
}

bool has_signal(std::span<const float> values) {
  return std::ranges::any_of(values, [](float value) { return value != 0 && std::isfinite(value); });
}

}  // namespace moecheck
