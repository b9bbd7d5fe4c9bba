#include "harness/judge/elements.h"

#include <algorithm>

#include "harness/verdicts/bound/activation_interval.h"
#include "harness/verdicts/compare.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

Tensor values_of(const Tensor& tensor) { return decoded(float_format(tensor.dtype()), tensor); }

}  // namespace

Judgement judge_bits(const Submission& submission) {
  const Tensor expected = run_op(submission.test_case.problem, submission.profile).at("out");
  const Comparison comparison{"out", &float_format(expected.dtype()), values_of(expected),
                              values_of(require_tensor(submission.outputs, "out"))};
  const Evidence evidence{expected.dim(0), expected.size()};
  if (auto mismatch = compare_bits(comparison))
    return failed(cause::FailedTest{}, std::move(*mismatch), evidence);
  if (expected.size() > 0 && !has_signal(comparison.expected.values<float>()))
    return without_signal(evidence);
  return passed(Verdict::BitExact, evidence);
}

std::optional<double> width_of_norm(const std::vector<Interval>& legal) {
  double bound_squares = 0;
  double reference_squares = 0;
  for (const Interval& values : legal) {
    if (!values.finite()) continue;
    bound_squares += double{values.radius()} * values.radius();
    reference_squares += double{values.mid} * values.mid;
  }
  if (reference_squares == 0) return std::nullopt;
  return std::sqrt(bound_squares / reference_squares);
}

Judgement judge_intervals(const std::string& name, const Tensor& out, const std::vector<Interval>& legal,
                          std::optional<double> width, const Grid& dtype, Rounds rounds) {
  const std::vector<float> actual = to_floats(out);
  const auto admits = [&](const Interval& values, float value) {
    return values.contains(value) || (rounds != Rounds::Never && dtype.round(value) == value &&
                                      dtype.round(values, Rounds::Always).contains(value));
  };
  Evidence evidence{.rows = out.dim(0), .bound_width = width};
  std::vector<float> expected(legal.size(), std::numeric_limits<float>::quiet_NaN());
  std::vector<uint8_t> wrong(legal.size());
  bool rejects_zeros = legal.empty();
  for (size_t i = 0; i < legal.size(); ++i) {
    if (!legal[i].finite()) continue;
    expected[i] = legal[i].mid;
    wrong[i] = !admits(legal[i], actual[i]);
    rejects_zeros |= !admits(legal[i], 0);
    ++evidence.elements;
  }
  const Comparison comparison{name, &float_format(out.dtype()), f32_tensor(out.shape(), expected),
                              values_of(out)};
  if (auto mismatch = mismatch_at(comparison, wrong))
    return failed({cause::FailedTest::Test::Interval, Verdict::Bounded}, std::move(*mismatch), evidence);
  return rejects_zeros ? passed(Verdict::Bounded, evidence) : without_signal(evidence);
}

std::vector<Interval> activation_intervals(const Submission& submission) {
  const Problem& problem = submission.test_case.problem;
  const Tensor z = problem.find("z");
  const Format& dtype = float_format(z.dtype());
  const ActivationInterval activation(activation_of(problem), submission.profile, dtype);
  const int64_t width = activated_width(problem);
  std::vector<Interval> legal(z.dim(0) * width);
  parallel_for(z.dim(0), [&](int64_t row) {
    std::vector<Interval> values(z.dim(1));
    std::ranges::transform(to_floats(z[row]), values.begin(), Interval::point);
    std::ranges::copy(activation(std::span(values).first(width), std::span(values).last(width)),
                      legal.begin() + row * width);
  });
  return legal;
}

}  // namespace moecheck
