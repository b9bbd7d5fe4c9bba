#include "harness/judge/ops.h"

#include <stdexcept>

#include "harness/judge/elements.h"
#include "harness/median.h"
#include "harness/verdicts/bound/gemm_error.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/lattice/lattice.h"
#include "reference/formats/convert.h"
#include "reference/layouts/weight_layout.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

// The median suits values that span the dtype's range, whose norm would describe only the largest few.
std::optional<double> median_width(const std::vector<Interval>& legal) {
  std::vector<double> widths;
  for (const Interval& values : legal) {
    if (values.finite() && values.mid != 0) widths.push_back(values.radius() / std::fabs(double{values.mid}));
  }
  if (widths.empty()) return std::nullopt;
  return median_of(std::move(widths));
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
  return judge_intervals("out", require_tensor(submission.outputs, "out"), legal, width_of_norm(legal),
                         Grid(*scheme.dtype), rounds_at(profile, RoundingPoint::Gemm1));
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
  const std::vector<Interval> legal = activation_intervals(submission);
  return judge_intervals("out", require_tensor(submission.outputs, "out"), legal, median_width(legal),
                         Grid(float_format(problem.find("z").dtype())), Rounds::Always);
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
    case Op::Align:
      return judge_align(submission);
    case Op::ActivationQuantize:
      return judge_activation_quantize(submission);
    case Op::Combine:
      return judge_combine(submission);
    case Op::MoeLayer:
    case Op::Route:
      break;
  }
  throw std::logic_error("judge_op: layers and routing have verdicts of their own");
}

}  // namespace moecheck
