#include "harness/judge/ops.h"

#include <stdexcept>

#include "harness/median.h"
#include "harness/verdicts/bound/activation_interval.h"
#include "harness/verdicts/bound/gemm_error.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/lattice/lattice.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layouts/weight_layout.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

Tensor values_of(const Tensor& tensor) { return decoded(float_format(tensor.dtype()), tensor); }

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

// For values that span the dtype's range, whose norm would describe only the largest few.
std::optional<double> median_width(const std::vector<Interval>& legal) {
  std::vector<double> widths;
  for (const Interval& values : legal) {
    if (values.finite() && values.mid != 0) widths.push_back(values.radius() / std::fabs(double{values.mid}));
  }
  if (widths.empty()) return std::nullopt;
  return median_of(std::move(widths));
}

// `legal` holds an interval for each element of "out". A value may also be one of those, rounded to `dtype`.
Judgement judge_intervals(const Submission& submission, const std::vector<Interval>& legal,
                          std::optional<double> width, const Grid& dtype, Rounds rounds) {
  const Tensor& out = require_tensor(submission.outputs, "out");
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
  const Comparison comparison{"out", &float_format(out.dtype()), f32_tensor(out.shape(), expected),
                              values_of(out)};
  if (auto mismatch = mismatch_at(comparison, wrong))
    return failed({cause::FailedTest::Test::Interval, Verdict::Bounded}, std::move(*mismatch), evidence);
  return rejects_zeros ? passed(Verdict::Bounded, evidence) : without_signal(evidence);
}

// Each element stands alone here, so its interval reaches further than in a layer.
constexpr float kLoneNoiseReach = 1.5F * kNoiseReach;

Judgement bound_gemm(const Submission& submission) {
  const Profile& profile = submission.profile;
  const auto [a, b] = gemm_operands(submission.test_case.problem);
  const Scheme scheme = scheme_of(submission.test_case.problem).value();
  FloatRows rows(a.rows, a.cols);
  for (int64_t row = 0; row < a.rows; ++row) dequantize_row(a, row, rows[row]);
  const Matrix weights = profile.gemm1.rounds_scales ? with_rounded_scales(b, *scheme.dtype) : b;
  WeightProducts products(weights, *scheme.dtype);
  const GemmError errors(
      products, rows,
      sum_model(profile.gemm1, profile.is_open(ProfileField::Gemm1), scheme, true, submission.arch), true);
  products.run();
  std::vector<Interval> legal(a.rows * b.rows);
  for (int64_t row = 0; row < a.rows; ++row) {
    const DotErrors of_row = errors[row];
    for (int64_t col = 0; col < b.rows; ++col) {
      const DotError error = of_row[col];
      const Interval changed{error.dot - error.below, error.dot, error.dot + error.above};
      legal[row * b.rows + col] =
          changed.widened(kLoneNoiseReach * error.noise + error.bias).with_fp32_error();
    }
  }
  return judge_intervals(submission, legal, width_of_norm(legal), Grid(*scheme.dtype),
                         rounds_at(profile, RoundingPoint::Gemm1));
}

Judgement judge_gemm(const Submission& submission) {
  const Profile& profile = submission.profile;
  const auto [a, b] = gemm_operands(submission.test_case.problem);
  const bool epilogue_matters = !a.row_scale.empty() || !b.row_scale.empty();
  if (!profile.is_open(ProfileField::Gemm1) &&
      !(epilogue_matters && profile.is_open(ProfileField::Epilogue))) {
    return judge_bits(submission);
  }
  return judge_lattice_first(submission, bound_gemm);
}

Judgement judge_activation(const Submission& submission) {
  const Problem& problem = submission.test_case.problem;
  if (is_complete(submission.profile, problem)) return judge_bits(submission);
  const Tensor z = problem.find("z");
  const Format& dtype = float_format(z.dtype());
  const ActivationInterval activation(activation_of(problem), submission.profile, dtype);
  const int64_t width = output_types(problem).at("out").shape.at(1);
  std::vector<Interval> legal(z.dim(0) * width);
  parallel_for(z.dim(0), [&](int64_t row) {
    std::vector<Interval> values(z.dim(1));
    std::ranges::transform(to_floats(z[row]), values.begin(), Interval::point);
    std::ranges::copy(activation(std::span(values).first(width), std::span(values).last(width)),
                      legal.begin() + row * width);
  });
  return judge_intervals(submission, legal, median_width(legal), Grid(dtype), Rounds::Always);
}

Tensor bytes_as_values(const Tensor& tensor) {
  Shape shape = tensor.rank() == 0 ? Shape{1} : tensor.shape();
  shape.back() *= static_cast<int64_t>(byte_width(tensor.dtype()));
  return decoded(kInt8, tensor.reinterpreted(DType::I8, shape));
}

// AITER pads its MX scales and leaves the padding as it finds it, so there only the scales themselves count.
bool differs_in_free_padding(const Problem& problem, const std::string& output, const Tensor& actual) {
  const std::string& layout = std::get<LayoutSpec>(problem.op).layout;
  if (!same_name(layout, "aiter") || !output.ends_with("_scale")) return false;
  const std::string name = output.substr(std::string_view("out_").size());
  const Problem arranged = arrange_weights(problem, layout);
  TensorMap tensors = all_tensors(arranged);
  tensors[name] = actual;
  return all_tensors(restore_weights(make_problem(arranged.op, tensors), layout)).at(name) ==
         all_tensors(problem).at(name);
}

Judgement judge_layout(const Submission& submission) {
  Evidence evidence;
  for (const auto& [name, expected] : run_op(submission.test_case.problem, submission.profile)) {
    const Tensor& actual = require_tensor(submission.outputs, name);
    evidence.elements += expected.size();
    if (expected.size() > 0) evidence.rows += expected.rank() == 0 ? 1 : expected.size() / expected.dim(-1);
    if (std::ranges::equal(expected.bytes(), actual.bytes())) continue;
    if (differs_in_free_padding(submission.test_case.problem, name, actual)) continue;
    return failed(cause::FailedTest{cause::FailedTest::Test::Layout},
                  compare_bits({name, &kInt8, bytes_as_values(expected), bytes_as_values(actual)}).value(),
                  evidence);
  }
  return passed(Verdict::BitExact, evidence);
}

}  // namespace

Judgement judge_op(const Submission& submission) {
  switch (op_of(submission.test_case.problem)) {
    case Op::Quantize:
      return judge_quantize(submission);
    case Op::Gemm:
      return judge_gemm(submission);
    case Op::Activation:
      return judge_activation(submission);
    case Op::Layout:
      return judge_layout(submission);
    case Op::MoeLayer:
    case Op::Route:
      break;
  }
  throw std::logic_error("judge_op: layers and routing have verdicts of their own");
}

}  // namespace moecheck
