// judge_quantize() of ops.h.
#include <fmt/core.h>

#include "harness/judge/ops.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/interval.h"
#include "reference/formats/convert.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

enum class Match : uint8_t {
  Bits,
  // GPUs divide approximately: a scale may be off by a few ulps, and a value that near a tie may go either
  // way.
  FewUlps,
};

struct Fit {
  std::optional<Mismatch> scales;
  std::optional<Mismatch> codes;

  bool holds() const { return !scales && !codes; }
  int64_t misses() const { return (scales ? count_wrong(*scales) : 0) + (codes ? count_wrong(*codes) : 0); }
};

class QuantizeCheck {
 public:
  explicit QuantizeCheck(const Submission& submission);

  bool has_static_scale() const { return static_scale_.has_value(); }
  const Quantization& target() const { return target_; }
  const Tensor& x() const { return x_; }
  int64_t specified_elements() const;
  bool has_signal() const { return moecheck::has_signal(values_); }

  Fit fit(const std::string& variant, Match match) const;

 private:
  int64_t group_of(int64_t row, int64_t col) const {
    if (target_.per_tensor()) return 0;
    return row * scales_.dim(1) + (target_.blocked() ? col / target_.block_cols : 0);
  }
  std::optional<Mismatch> wrong_row_scales(const TensorMap& reference, Match match) const;
  bool scale_is_near(const GroupQuantizer& quantizer, int64_t group) const;
  bool code_is_near(const GroupQuantizer& quantizer, const Grid& grid, float value, float scale,
                    float code) const;

  Quantization target_;
  Tensor x_;
  std::vector<float> values_;
  Tensor codes_;  // the backend's, as F32
  Tensor scales_;
  Tensor row_scales_;  // where each row has a global scale
  std::optional<float> static_scale_;
  std::vector<float> amaxes_;
  std::vector<uint8_t> specified_;  // for each group; variants say nothing of values that are not finite
};

QuantizeCheck::QuantizeCheck(const Submission& submission)
    : target_(scheme_of(submission.test_case.problem).value().activations),
      x_(submission.test_case.problem.find("x")),
      values_(to_floats(x_)),
      codes_(decoded(*target_.element, require_tensor(submission.outputs, "q"))),
      scales_(decoded(*target_.scale, require_tensor(submission.outputs, "scale"))),
      row_scales_(find_tensor(submission.outputs, "scale2")),
      amaxes_(scales_.size()),
      specified_(scales_.size(), 1) {
  if (const Tensor given = submission.test_case.problem.find("x_scale"))
    static_scale_ = to_floats(given).at(0);
  for (int64_t i = 0; i < x_.size(); ++i) {
    const int64_t group = group_of(i / x_.dim(1), i % x_.dim(1));
    amaxes_[group] = std::fmax(amaxes_[group], std::fabs(values_[i]));
    if (!std::isfinite(values_[i]) && !(target_.per_tensor() && static_scale_)) specified_[group] = 0;
  }
  for (int64_t row = 0; target_.global_per_row && row < x_.dim(0); ++row) {
    const std::span<uint8_t> groups = std::span(specified_).subspan(row * scales_.dim(1), scales_.dim(1));
    std::ranges::fill(groups, std::ranges::min(groups));
  }
}

int64_t QuantizeCheck::specified_elements() const {
  int64_t count = 0;
  for (int64_t i = 0; i < x_.size(); ++i) {
    count += specified_[group_of(i / x_.dim(1), i % x_.dim(1))] != 0 && std::isfinite(values_[i]) ? 1 : 0;
  }
  return count;
}

bool QuantizeCheck::scale_is_near(const GroupQuantizer& quantizer, int64_t group) const {
  const float error = target_.scale == &kF32 && !static_scale_ ? kFewUlps : 0;
  const float scale = scales_.values<float>()[group];
  return scale >= quantizer.scale_for(amaxes_[group] * (1 - kFewUlps)).stored * (1 - error) &&
         scale <= quantizer.scale_for(amaxes_[group] * (1 + kFewUlps)).stored * (1 + error);
}

// Dividing by a power of two is exact on any device, so there a tie has one answer.
bool QuantizeCheck::code_is_near(const GroupQuantizer& quantizer, const Grid& grid, float value, float scale,
                                 float code) const {
  const float divisor = scale * quantizer.global_scale();
  if (is_power_of_two(divisor)) {
    return code == decode(*target_.element, quantizer.code(value, {scale, divisor, divisor, true}));
  }
  const Interval quotient = Interval::point(value / divisor).with_fp32_error();
  const auto nearest = [&](float y) {
    return grid.nearest(std::clamp(y, quantizer.lowest(), quantizer.fields().qmax));
  };
  return code >= nearest(quotient.low) && code <= nearest(quotient.high);
}

std::optional<Mismatch> QuantizeCheck::wrong_row_scales(const TensorMap& reference, Match match) const {
  const Comparison scales{"scale2", &kF32, reference.at("q_scale2"), row_scales_};
  std::vector<uint8_t> wrong(row_scales_.size());
  for (int64_t row = 0; row < row_scales_.size(); ++row) {
    const float expected = scales.expected.values<float>()[row];
    // Any finite scale will do for a row of zeros.
    const float error = expected == 0          ? std::numeric_limits<float>::max()
                        : match == Match::Bits ? 0
                                               : kFewUlps * expected;
    wrong[row] = specified_[group_of(row, 0)] != 0 &&
                 !(std::fabs(row_scales_.values<float>()[row] - expected) <= error);
  }
  return mismatch_at(scales, wrong);
}

Fit QuantizeCheck::fit(const std::string& variant, Match match) const {
  const GroupQuantizer of_tensor(target_, variant, static_scale_, largest_magnitude(values_));
  const auto of_row = [&](int64_t row) {
    if (!target_.global_per_row) return of_tensor;
    return of_tensor.with_tensor_amax(
        largest_magnitude(std::span(amaxes_).subspan(group_of(row, 0), scales_.dim(1))));
  };
  const TensorMap reference = write_activation(quantize(x_, of_tensor), "q", target_);
  if (auto wrong = target_.global_per_row ? wrong_row_scales(reference, match) : std::nullopt)
    return {std::move(wrong)};
  const Comparison scales{"scale", target_.scale, decoded(*target_.scale, reference.at("q_scale")), scales_};
  const Comparison codes{"q", target_.element, decoded(*target_.element, reference.at("q")), codes_};
  const auto expected_scales = scales.expected.values<float>();
  const auto actual_scales = scales_.values<float>();
  const auto expected_codes = codes.expected.values<float>();
  const auto actual_codes = codes_.values<float>();

  std::vector<uint8_t> wrong_scales(scales_.size());
  for (int64_t group = 0; group < scales_.size(); ++group) {
    if (specified_[group] == 0 || same_bits(expected_scales[group], actual_scales[group])) continue;
    wrong_scales[group] = match == Match::Bits || !scale_is_near(of_row(group / scales_.dim(1)), group);
  }
  const Grid grid(*target_.element);
  std::vector<uint8_t> wrong_codes(codes_.size());
  for (int64_t row = 0; row < x_.dim(0); ++row) {
    const GroupQuantizer quantizer = of_row(row);
    for (int64_t col = 0; col < x_.dim(1); ++col) {
      const int64_t group = group_of(row, col);
      const int64_t i = row * codes_.dim(1) + col;
      const float value = values_[row * x_.dim(1) + col];
      if (specified_[group] == 0 || !std::isfinite(value)) continue;
      if (actual_scales[group] == 0 && (expected_scales[group] == 0 || match == Match::FewUlps)) {
        wrong_codes[i] = !std::isfinite(actual_codes[i]);  // any other code stands for 0
      } else if (match == Match::Bits) {
        wrong_codes[i] = !same_bits(expected_codes[i], actual_codes[i]);
      } else {
        wrong_codes[i] = !code_is_near(quantizer, grid, value, actual_scales[group], actual_codes[i]);
      }
    }
  }
  return {mismatch_at(scales, wrong_scales), mismatch_at(codes, wrong_codes)};
}

}  // namespace

Judgement judge_quantize(const Submission& submission) {
  const QuantizeCheck check(submission);
  const bool open = submission.profile.is_open(ProfileField::XQuant);
  std::vector<std::string> variants = legal_quantizers(check.target(), check.has_static_scale());
  if (!open) variants = {submission.profile.x_quant.empty() ? variants.front() : submission.profile.x_quant};

  const Evidence evidence{check.x().dim(0), check.specified_elements()};
  Verdict verdict = Verdict::BitExact;
  std::vector<std::string> fitting;
  std::optional<Fit> nearest;
  std::string nearest_variant;
  for (const std::string& variant : variants) {
    Fit fit = check.fit(variant, Match::Bits);
    if (fit.holds()) fitting.push_back(variant);
    if (nearest && nearest->misses() <= fit.misses()) continue;
    nearest = std::move(fit);
    nearest_variant = variant;
  }
  if (fitting.empty() && open && check.target().scale != &kE8m0) {
    verdict = Verdict::Bounded;
    std::ranges::copy_if(variants, std::back_inserter(fitting), [&](const std::string& variant) {
      return check.fit(variant, Match::FewUlps).holds();
    });
  }
  if (fitting.empty()) {
    const cause::FailedTest none_fits{.test = cause::FailedTest::Test::Quantizer,
                                      .nearest_quantizer = nearest_variant};
    return failed(open ? none_fits : cause::FailedTest{},
                  nearest->scales ? std::move(*nearest->scales) : std::move(*nearest->codes), evidence);
  }
  const bool is_blind = check.x().size() > 0 && (evidence.elements == 0 || !check.has_signal());
  Judgement judgement = is_blind ? without_signal(evidence) : passed(verdict, evidence);
  if (open) judgement.fitting_quantizers = std::move(fitting);
  return judgement;
}

}  // namespace moecheck
