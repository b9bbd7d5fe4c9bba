// judge_activation_quantize() of ops.h.
#include "harness/judge/elements.h"
#include "harness/judge/ops.h"
#include "harness/verdicts/bound/quantizer_interval.h"
#include "harness/verdicts/compare.h"
#include "reference/exchange/steps.h"
#include "reference/ops/ops.h"
#include "reference/ops/quantize_results.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

Judgement judge_codes_and_scales(const Submission& submission, const Quantization& target) {
  const TensorMap reference = run_op(submission.test_case.problem, submission.profile);
  const Tensor codes = decoded(*target.element, reference.at("q"));
  const Evidence evidence{codes.dim(0), codes.size()};
  for (const auto& [name, format] :
       {std::pair("scale2", &kF32), {"scale", target.scale}, {"q", target.element}}) {
    if (!reference.contains(name)) continue;
    if (auto mismatch = compare_bits({name, format, decoded(*format, reference.at(name)),
                                      decoded(*format, require_tensor(submission.outputs, name))}))
      return failed(cause::FailedTest{}, std::move(*mismatch), evidence);
  }
  const bool is_blind = codes.size() > 0 && !has_signal(codes.values<float>());
  return is_blind ? without_signal(evidence) : passed(Verdict::BitExact, evidence);
}

}  // namespace

Judgement judge_activation_quantize(const Submission& submission) {
  const Problem& problem = submission.test_case.problem;
  const Profile& profile = submission.profile;
  const Scheme scheme = scheme_of(problem).value();
  if (is_complete(profile, problem)) return judge_codes_and_scales(submission, scheme.activations);

  const Grid dtype(*scheme.dtype);
  std::vector<Interval> h = activation_intervals(submission);
  for (Interval& value : h) value = dtype.round(value, rounds_at(profile, RoundingPoint::Act));
  if (!std::ranges::all_of(h, &Interval::finite))
    return {Skipped{"a legal activation of this data is not finite"}};
  const int64_t width = activated_width(problem);
  const Tensor static_scale = problem.find("act_scale");
  const Tensor values = dequantized_results(submission.outputs, scheme.activations, width, static_scale);
  const bool open = profile.is_open(ProfileField::ActQuant);
  std::optional<Judgement> nearest;
  for (const std::string& variant :
       open ? legal_quantizers(scheme.activations, static_cast<bool>(static_scale))
            : std::vector{profile.act_quant}) {
    std::vector<Interval> legal = h;
    quantize_intervals(output_quantizer(problem, variant), largest_magnitude(h), width, legal);
    Judgement judgement =
        judge_intervals("dequantized", values, legal, width_of_norm(legal), dtype, Rounds::Never);
    if (judgement.status() != Status::Fail) return judgement;
    if (nearest && count_wrong(nearest->mismatch.value()) <= count_wrong(judgement.mismatch.value()))
      continue;
    if (open) std::get<cause::FailedTest>(judgement.outcome.failure()->cause).nearest_quantizer = variant;
    nearest = std::move(judgement);
  }
  return std::move(nearest).value();
}

}  // namespace moecheck
