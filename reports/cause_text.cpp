#include "reports/cause_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "reports/text.h"

namespace moecheck {
namespace {

std::string condition_text(const Condition& condition) {
  const std::string size = condition.key == "routes" ? "tokens x top_k" : condition.key;
  switch (condition.kind) {
    case Condition::Kind::Above:
      return fmt::format("{} > {}", size, condition.number);
    case Condition::Kind::AtMost:
      return fmt::format("{} <= {}", size, condition.number);
    case Condition::Kind::NoMultipleOf:
      return fmt::format("{} not a multiple of {}", size, condition.number);
    case Condition::Kind::SeveralBlocks:
      return fmt::format("more than one column block of scales in {}", size == "hidden" ? "W13" : "W2");
    case Condition::Kind::OneOf:
      break;
  }
  return fmt::format("{}{}", condition.key == "scheme" ? "" : condition.key + "=",
                     fmt::join(condition.values, " or "));
}

}  // namespace

std::string culprit_text(Culprit culprit) {
  constexpr auto kTexts = name_list(
      "", "routing",
      "dispatch, tiling or the final store: some rows or tiles are wrong, and the same arithmetic is right "
      "in others",
      "x's quantizer or its scales", "W13's codes", "W13's scales",
      "GEMM1: its accumulator, or the rounding of its result", "the activation function",
      "h's quantizer, its scales, or its rounding", "W2's codes", "W2's scales",
      "GEMM2: its accumulator, or the rounding of its result",
      "the router weight, or the rounding of its product", "the sum over routes, or the final store",
      "a constant factor before the activation: on x, on W13's scales or in GEMM1",
      "a constant factor after the activation: on h, W2's scales, GEMM2, the router weight or the sum",
      "a stage before GEMM2: h is already wrong, even where all scales are equal",
      "GEMM2 or a later stage, even where all scales are equal",
      "state that earlier calls left: the case passes alone in a new worker",
      "intermittent: equal calls give different results");
  static_assert(kTexts.size() == stored_names(Culprit{}).size());
  return std::string(kTexts.at(static_cast<size_t>(culprit)));
}

std::string recurrence_text(const Recurrence& recurrence) {
  return fmt::format("{} of {} were wrong ({:.3g}%)", with_commas(recurrence.wrong),
                     counted(recurrence.calls, "call"),
                     100 * static_cast<double>(recurrence.wrong) /
                         static_cast<double>(std::max<int64_t>(recurrence.calls, 1)));
}

std::string conditions_text(const FailureGroup& group) {
  if (group.conditions.empty()) return "";
  std::string text = "only";
  bool has_with = false;
  for (const Condition& condition : group.conditions) {
    if (condition.key != "scheme") text += std::exchange(has_with, true) ? " and" : " with";
    text += " " + condition_text(condition);
  }
  if (group.passes == 0) return text + ": all such cases fail";
  return fmt::format("{}: {} of the {} such cases fail", text, with_commas(group.failures),
                     with_commas(group.failures + group.passes));
}

}  // namespace moecheck
