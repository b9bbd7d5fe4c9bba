#include "harness/diagnose/diagnosis.h"

#include <algorithm>

#include "harness/diagnose/known_fault.h"
#include "harness/diagnose/pattern.h"
#include "harness/judge/judge.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

constexpr int64_t kMostElementsMapped = int64_t{1} << 28;

// The elements that still hold the first poison, where the worker found some unwritten.
std::optional<Mismatch> unwritten_elements(const TensorMap& outputs, const Failure& failure) {
  const Tensor output = find_tensor(outputs, failure.tensor);
  if (failure.kind != FailureKind::UnwrittenOutput || !output || output.size() > kMostElementsMapped)
    return std::nullopt;
  const size_t width = byte_width(output.dtype());
  Mismatch mismatch{.stage = failure.tensor, .wrong = Tensor(DType::U8, output.shape())};
  const std::span<uint8_t> flags = mismatch.wrong.mutable_values<uint8_t>();
  for (size_t i = 0; i < flags.size(); ++i) {
    flags[i] = std::ranges::all_of(output.bytes().subspan(i * width, width),
                                   [](std::byte byte) { return byte == std::byte{RunOptions().poison}; });
  }
  return mismatch;
}

bool is_all_zero(const Tensor& out) {
  return out && std::ranges::all_of(out.bytes(), [](std::byte byte) { return byte == std::byte{0}; });
}

void add_wrong_elements(Failure& failure, const Problem& problem, const TensorMap& outputs,
                        const WrongElements& wrong) {
  const Mismatch& mismatch = wrong.mismatch();
  failure.place = error_place(wrong);
  failure.error_map = error_map(wrong);
  if (mismatch.actual && mismatch.stage != "topk_ids") {
    const ErrorSize size = error_size(wrong);
    failure.size.relative = size.relative;
    failure.size.not_finite = size.not_finite;
    const bool narrow = op_of(problem) == Op::MoeLayer && mismatch.stage != "topk_weights";
    failure.example = first_wrong_element(wrong, narrow ? scheme_of(problem).value().dtype : nullptr);
  }
  failure.patterns = place_patterns(wrong);
  if (const std::optional<ErrorPattern> values =
          mismatch.actual ? value_pattern(wrong, failure.size) : ErrorPattern{PatternKind::NeverWritten})
    failure.patterns.insert(failure.patterns.begin(), *values);
  if (mismatch.stage != "out" && is_all_zero(find_tensor(outputs, "out")))
    failure.patterns.push_back({PatternKind::OutAllZeros});
}

// A profile that is slightly off fails as surely as a kernel that is, but is mended elsewhere.
void compare_with_bound(const Case& test, const Examination& examination, cause::FailedTest& failed) {
  TensorMap results = examination.outputs;
  const TensorTypes stages = stage_types(test.problem);
  std::erase_if(results, [&](const auto& entry) {
    return stages.contains(entry.first) && !entry.first.starts_with("topk_");
  });
  const Profile open = required_declaration(examination.profile, test.problem, examination.arch);
  const Judgement judgement = judge(test, results, open, examination.arch);
  using Other = cause::FailedTest::OtherArithmetic;
  if (judgement.status() == Status::Fail) failed.other_arithmetic = Other::DoesNotFit;
  if (judgement.status() == Status::Pass) failed.other_arithmetic = Other::Fits;
  failed.other_bound_width = judgement.outcome.evidence().bound_width;
}

}  // namespace

void diagnose(const Case& test, Examination& examination) {
  Failure& failure = *examination.result.outcome.failure();
  const std::optional<Breach>& breach = examination.breach;
  const Problem& problem = breach ? breach->test.problem : test.problem;
  const TensorMap& outputs = breach ? breach->outputs : examination.outputs;
  std::optional<Mismatch> mismatch = breach ? breach->mismatch : examination.judgement.mismatch;
  if (!mismatch) mismatch = unwritten_elements(outputs, failure);
  if (mismatch && count_wrong(*mismatch) > 0)
    add_wrong_elements(failure, problem, outputs, WrongElements(problem, outputs, std::move(*mismatch)));
  if (breach || outputs.empty()) return;
  auto* failed = std::get_if<cause::FailedTest>(&failure.cause);
  if (failed != nullptr && failed->test == cause::FailedTest::Test::Bits &&
      failed->verdict == Verdict::BitExact) {
    failed->profile = examination.profile.name;
    compare_with_bound(test, examination, *failed);
    failure.size.within_bound = failed->other_arithmetic == cause::FailedTest::OtherArithmetic::Fits;
  }
}

void name_known_fault(const Case& test, Examination& examination) {
  Failure& failure = *examination.result.outcome.failure();

  if (!examination.breach && !examination.outputs.empty() && is_steady(failure.culprit))
    failure.known_fault = known_fault(test, examination, failure.culprit);
}

}  // namespace moecheck
