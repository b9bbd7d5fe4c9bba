#include "harness/verdicts/probe/quantizer_values.h"

#include <algorithm>
#include <tuple>

#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

// Rounded scales are more than 6% apart, so two that are nearer than twice that have none between them.
constexpr float kTwoScaleSteps = 1.13F;

// The scales that one group may get.
struct ScaleChoice {
  ValueRange scale;
  float qmax;
  float lowest;
  bool decides_ties;  // dividing by it is exact, and ties go to even
};

auto rule_of(const GroupQuantizer& quantizer) {
  const QuantizerFields& fields = quantizer.fields();
  return std::tuple(fields.pow2, fields.formula == ScaleFormula::Binade, fields.qmax);
}

void add_scales(const GroupQuantizer& quantizer, ValueRange amax, std::vector<ScaleChoice>& choices) {
  const QuantizerFields& fields = quantizer.fields();
  const bool is_power = fields.pow2 != PowerOfTwo::None;
  const auto add = [&](ValueRange scale) {
    const ScaleChoice choice{is_power ? scale : scale.blurred(), fields.qmax, quantizer.lowest(),
                             is_power && fields.rounding == Rounding::NearestEven};
    const auto covers = [&](const ScaleChoice& other) {
      const ValueRange reach = other.scale.widened(is_power ? 0 : kFewUlps / 2 * other.scale.high);
      return reach.low <= choice.scale.low && choice.scale.high <= reach.high &&
             other.decides_ties == choice.decides_ties;
    };
    if (std::ranges::none_of(choices, covers)) choices.push_back(choice);
  };
  if (fields.formula != ScaleFormula::Binade) amax = amax.blurred();
  const float low = quantizer.scale_for(amax.low).value;
  const float high = quantizer.scale_for(amax.high).value;
  const bool are_neighbours =
      is_power ? high <= 2 * low : quantizer.quantization().global_scale && high < kTwoScaleSteps * low;
  if (!are_neighbours) return add({std::min(low, high), std::max(low, high)});
  add({low, low});
  add({high, high});
}

std::vector<ScaleChoice> scale_choices(const QuantizerRule& rule, const LegalValues& amax) {
  std::vector<ScaleChoice> choices;
  for (const GroupQuantizer& quantizer : rule) {
    for (const ValueRange range : amax.ranges()) add_scales(quantizer, range, choices);
  }
  return choices;
}

LegalValues round_trip(const Grid& element, ValueRange value, const ScaleChoice& choice) {
  if (choice.scale.high == 0) return LegalValues(0);
  ValueRange scaled = value * ValueRange{1 / choice.scale.high, 1 / std::max(choice.scale.low, kUnderflow)};
  if (!choice.decides_ties) scaled = scaled.blurred();
  const auto code = [&](float y) { return element.nearest(std::clamp(y, choice.lowest, choice.qmax)); };
  const float low = code(scaled.low);
  const float high = code(scaled.high);
  const bool are_neighbours = high - low <= 2 * element.half_step(std::min(std::fabs(low), std::fabs(high)));
  if (!are_neighbours) return LegalValues(ValueRange{low, high} * choice.scale);
  LegalValues result(ValueRange{low, low} * choice.scale);
  result.add(ValueRange{high, high} * choice.scale);
  return result;
}

// Under a global scale that comes from the row's largest value. The code of a group's scale falls as that
// rises.
std::vector<ScaleChoice> row_scale_choices(const QuantizerRule& rule, ValueRange row_amax,
                                           const LegalValues& amax) {
  std::vector<ScaleChoice> choices;
  row_amax = row_amax.blurred();
  // Variants differ by no more than the blur.
  const GroupQuantizer least = rule.front().with_tensor_amax(std::max(row_amax.low, 0.0F));
  const GroupQuantizer most = rule.front().with_tensor_amax(row_amax.high);
  const auto add = [&](ValueRange codes) {
    const ValueRange scale = codes * ValueRange{least.global_scale(), most.global_scale()};
    choices.push_back({scale.blurred(), least.fields().qmax, least.lowest(), false});
  };
  for (const ValueRange range : amax.ranges()) {
    const float low = most.scale_for(range.blurred().low).stored;
    const float high = least.scale_for(range.blurred().high).stored;
    if (high >= kTwoScaleSteps * low || high == low) {
      add({low, high});
    } else {
      add({low, low});
      add({high, high});
    }
  }
  return choices;
}

// Under a per-tensor scale, a quantizer is made for one largest value.
std::vector<ScaleChoice> tensor_scale_choices(const QuantizerRule& rule, const LegalValues& amax) {
  std::vector<ScaleChoice> choices;
  for (const GroupQuantizer& quantizer : rule) {
    for (const ValueRange range : amax.ranges()) {
      const auto scale_at = [&](float value) {
        return quantizer.with_tensor_amax(value).scale_for(value).value;
      };
      const ValueRange scale = ValueRange{scale_at(range.low), scale_at(range.high)}.blurred();
      choices.push_back({scale, quantizer.fields().qmax, quantizer.lowest(), false});
    }
  }
  return choices;
}

}  // namespace

std::vector<QuantizerRule> quantizer_rules(const InputQuantizer& quantizer, bool open) {
  if (!quantizer.active()) return {{}};
  std::vector<QuantizerRule> rules;
  for (const std::string& name :
       open ? legal_quantizers(quantizer.quantization, quantizer.static_scale.has_value())
            : std::vector{quantizer.variant}) {
    const GroupQuantizer variant(quantizer.quantization, name, quantizer.static_scale);
    const auto rule = std::ranges::find(rules, rule_of(variant),
                                        [](const QuantizerRule& other) { return rule_of(other.front()); });
    (rule == rules.end() ? rules.emplace_back() : *rule).push_back(variant);
  }
  return rules;
}

LegalValues largest_of(std::span<const LegalValues> values, const LegalValues& so_far) {
  const auto least_of = [](const LegalValues& value) {
    return std::ranges::min(value.ranges(), {}, &ValueRange::smallest).smallest();
  };
  float least = least_of(so_far);
  for (const LegalValues& value : values) least = std::max(least, least_of(value));
  LegalValues largest;
  const auto add = [&](const LegalValues& value) {
    for (const ValueRange range : value.ranges()) {
      if (range.largest() >= least)
        largest.add(ValueRange{std::max(range.smallest(), least), range.largest()});
    }
  };
  add(so_far);
  std::ranges::for_each(values, add);
  return largest;
}

void quantize_values(const QuantizerRule& rule, const LegalValues& tensor_amax, std::span<LegalValues> row) {
  if (rule.empty()) return;
  const Quantization& target = rule.front().quantization();
  const Grid element(*target.element);
  const size_t width = target.blocked() ? target.block_cols : row.size();
  const LegalValues row_amax = target.global_per_row ? largest_of(row) : LegalValues(0);
  if (!row_amax.finite()) return static_cast<void>(std::ranges::fill(row, row_amax));
  for (size_t first = 0; first < row.size(); first += width) {
    const std::span<LegalValues> group = row.subspan(first, std::min(width, row.size() - first));
    const LegalValues amax = target.per_tensor() ? tensor_amax : largest_of(group);
    if (!amax.finite()) {
      std::ranges::fill(group, amax);
      continue;
    }
    const std::vector<ScaleChoice> choices =
        target.global_per_row ? row_scale_choices(rule, row_amax.hull(), amax)
                              : (target.per_tensor() ? tensor_scale_choices : scale_choices)(rule, amax);
    for (LegalValues& value : group) {
      value = value.map([&](ValueRange range) {
        LegalValues results;
        for (const ScaleChoice& choice : choices) results.add(round_trip(element, range, choice));
        return results;
      });
    }
  }
}

}  // namespace moecheck
