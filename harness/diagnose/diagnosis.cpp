#include "harness/diagnose/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>

#include "harness/check/judge.h"
#include "harness/diagnose/known_fault.h"
#include "harness/diagnose/pattern.h"
#include "harness/verdicts/compare.h"
#include "harness/verdicts/legal_profiles.h"
#include "reference/ops/ops.h"

namespace moecheck {
namespace {

constexpr int64_t kMostElementsMapped = int64_t{1} << 28;

// The elements that still hold the poison of the first one, which the worker found unwritten.
std::optional<Mismatch> unwritten_elements(const Problem& problem, const TensorMap& outputs,
                                           const std::string& message) {
  for (const auto& [name, type] : output_types(problem)) {
    const Tensor output = find_tensor(outputs, name);
    const bool named = message.find("never wrote") != std::string::npos &&
                       message.find(fmt::format("output '{}'", name)) != std::string::npos;
    if (!named || !output || output.size() > kMostElementsMapped) continue;
    const size_t width = byte_width(output.dtype());
    Mismatch mismatch{.stage = name, .wrong = Tensor(DType::U8, output.shape())};
    const std::span<uint8_t> flags = mismatch.wrong.mutable_values<uint8_t>();
    for (size_t i = 0; i < flags.size(); ++i) {
      flags[i] = std::ranges::all_of(output.bytes().subspan(i * width, width),
                                     [](std::byte byte) { return byte == std::byte{RunOptions().poison}; });
    }
    if (count_wrong(mismatch) > 0) return mismatch;
  }
  return std::nullopt;
}

bool is_all_zero(const Tensor& out) {
  return out && std::ranges::all_of(out.bytes(), [](std::byte byte) { return byte == std::byte{0}; });
}

Diagnosis describe_wrong(const Problem& problem, const TensorMap& outputs, const WrongElements& wrong) {
  const Mismatch& mismatch = wrong.mismatch();
  Diagnosis diagnosis{
      .stage = mismatch.stage, .extent = describe_extent(wrong), .error_map = error_map(wrong)};
  std::vector<std::string> patterns = place_patterns(wrong);
  patterns.insert(patterns.begin(), mismatch.actual ? value_pattern(wrong) : "never written");
  if (mismatch.stage != "out" && is_all_zero(find_tensor(outputs, "out")))
    patterns.emplace_back("out is all zeros");
  std::erase(patterns, "");
  diagnosis.pattern = join(patterns, "; ");
  if (mismatch.actual && mismatch.stage != "topk_ids") {
    const bool narrow = op_of(problem) == Op::MoeLayer && mismatch.stage != "topk_weights";
    diagnosis.example = describe_example(wrong, narrow ? scheme_from_params(problem.params).dtype : nullptr);
  }
  return diagnosis;
}

void drop_description(std::string& message, const Mismatch& mismatch) {
  // The verdict on routing has a form of its own.
  if (message.starts_with(mismatch.stage + " wrong in ")) message.erase(0, message.find("; ") + 2);
  const std::string description = describe(mismatch);
  const size_t at = message.find(description);
  if (at == std::string::npos) return;
  const size_t separator = at >= 2 ? 2 : 0;
  message.erase(at - separator, description.size() + separator);
}

// A profile that is slightly off fails as surely as a kernel that is, but is mended elsewhere.
std::string compare_with_bound(const Case& test, const Examination& examination) {
  TensorMap results = examination.outputs;
  const TensorTypes stages = stage_types(test.problem);
  std::erase_if(results, [&](const auto& entry) {
    return stages.contains(entry.first) && !entry.first.starts_with("topk_");
  });
  const Profile open = required_declaration(examination.profile, test.problem, examination.arch);
  const Judgement judgement = judge(test, results, open, examination.arch);
  if (judgement.status == Status::Fail) return ", and no other legal arithmetic gives them";
  if (judgement.status != Status::Pass) return "";
  const std::string width =
      judgement.bound_width ? fmt::format(" ({:.1f}%)", 100 * *judgement.bound_width) : "";
  return fmt::format(
      ", but the result is within the bound of legal arithmetic{}. The profile may be wrong rather than the "
      "kernel: 'moecheck identify' looks for one that fits",
      width);
}

std::string plain_reason(const Case& test, const Examination& examination) {
  if (examination.result.verdict == Verdict::Lattice)
    return "every correct kernel gives the expected bits on this data";
  if (examination.result.verdict != Verdict::BitExact) return "the result is wrong";
  const std::string& name = examination.profile.name;
  return fmt::format("the bits are not those of {}{}",
                     name.empty() ? "the declared profile" : "the profile " + name,
                     compare_with_bound(test, examination));
}

}  // namespace

void diagnose(const Case& test, Examination& examination) {
  Result& result = examination.result;
  const std::optional<Breach>& breach = examination.breach;
  const Problem& problem = breach ? breach->test.problem : test.problem;
  const TensorMap& outputs = breach ? breach->outputs : examination.outputs;
  std::optional<Mismatch> mismatch = breach ? breach->mismatch : examination.judgement.mismatch;
  if (mismatch) drop_description(result.message, *mismatch);
  if (result.message.empty()) result.message = plain_reason(test, examination);
  if (!mismatch) mismatch = unwritten_elements(problem, outputs, result.message);
  result.diagnosis =
      mismatch && count_wrong(*mismatch) > 0
          ? describe_wrong(problem, outputs, WrongElements(problem, outputs, std::move(*mismatch)))
          : Diagnosis();
  if (!breach && !outputs.empty()) result.diagnosis->known_fault = known_fault(test, examination);
}

}  // namespace moecheck
