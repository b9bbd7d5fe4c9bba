#include "harness/verdicts/bound/quantizer_interval.h"

#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/quantizer.h"

namespace moecheck {
namespace {

// Neighbouring normal e4m3 values are at most this far apart, and those with one between are further.
constexpr float kE4m3Step = 1.126F;
// Zero, but for the underflows that intervals allow for.
constexpr float kAsGoodAsZero = 0x1p-100F;

// Runs of values that share a scale, row by row.
struct Groups {
  int64_t cols;
  int64_t length;
  int64_t per_row;
  int64_t count;

  Groups(const Quantization& quantization, int64_t row_length, size_t values)
      : cols(row_length),
        length(quantization.blocked() ? quantization.block_cols : cols),
        per_row(ceil_div(cols, length)),
        count(static_cast<int64_t>(values) / cols * per_row) {}

  template <typename T>
  std::span<T> of(std::span<T> values, int64_t group) const {
    const int64_t first = group % per_row * length;
    return values.subspan(group / per_row * cols + first, std::min(length, cols - first));
  }
};

// A quantizer under the least, the reference's and the greatest tensor-wide magnitude.
class ScaleRange {
 public:
  ScaleRange(const InputQuantizer& quantizer, const Interval& tensor_amax)
      : mid_(quantizer.quantization, quantizer.variant, quantizer.static_scale),
        low_(mid_),
        high_(mid_),
        tensor_may_be_zero_(quantizer.needs_tensor_amax() && tensor_amax.low == 0) {
    set_tensor_amax(tensor_amax);
  }

  const QuantizerFields& fields() const { return mid_.fields(); }

  // Must be called for each group in turn, since a row may have a global scale of its own.
  void enter(const Groups& groups, std::span<const Interval> values, int64_t group) {
    if (mid_.quantization().global_per_row && group % groups.per_row == 0)
      set_tensor_amax(largest_magnitude(values.subspan(group / groups.per_row * groups.cols, groups.cols)));
  }

  Interval operator()(const Interval& amax) const {
    const float least = amax.low * (1 - kFewUlps);
    const float most = amax.high * (1 + kFewUlps);
    Interval scale{low_.scale_for(least).value, mid_.scale_for(amax.mid).value, high_.scale_for(most).value};
    // The code of a group's scale falls as the global scale rises.
    if (low_.global_scale() != high_.global_scale()) {
      scale.low = high_.scale_for(least).stored * low_.global_scale();
      scale.high = low_.scale_for(most).stored * high_.global_scale();
    }
    // Some variants give zeros the scale 1.
    if (mid_.quantization().per_tensor() ? tensor_may_be_zero_ : amax.low == 0) scale.low = 0;
    scale.low = std::min(scale.low, scale.high);
    scale.mid = std::clamp(scale.mid, scale.low, scale.high);
    return scale;
  }

 private:
  void set_tensor_amax(const Interval& amax) {
    low_ = mid_.with_tensor_amax(amax.low * (1 - kFewUlps));
    high_ = mid_.with_tensor_amax(amax.high * (1 + kFewUlps));
    mid_ = mid_.with_tensor_amax(amax.mid);
  }

  GroupQuantizer mid_;
  GroupQuantizer low_;
  GroupQuantizer high_;
  bool tensor_may_be_zero_;
};

// Whether no scale lies between the two ends.
bool only_ends(const Interval& scale, const InputQuantizer& quantizer) {
  if (scale.low == scale.high) return true;
  if (is_power_of_two(scale.low) && scale.high == 2 * scale.low && !quantizer.quantization.global_scale)
    return true;
  return quantizer.quantization.scale == &kE4m3 && quantizer.static_scale &&
         scale.high <= kE4m3Step * scale.low;
}

class ElementRounder {
 public:
  ElementRounder(const Format& element, float ceiling) : grid_(element), ceiling_(ceiling) {}

  Interval under_ends(const Interval& value, const Interval& scale) const {
    Interval result = Interval::point(code(value.mid, scale.mid) * scale.mid);
    result.include(code(value.low, scale.low) * scale.low);
    result.include(code(value.high, scale.low) * scale.low);
    result.include(code(value.low, scale.high) * scale.high);
    result.include(code(value.high, scale.high) * scale.high);
    return result;
  }

  Interval under_range(Interval value, const Interval& scale) const {
    Interval result = within_half_step(value, scale);
    result.mid = code(value.mid, scale.mid) * scale.mid;
    result.include(result.mid);
    return result;
  }

  // Where no scale is 0, the codes of the ends say more.
  Interval under_positive_range(Interval value, const Interval& scale) const {
    Interval result = within_half_step(value, scale);
    const float least = lesser(nearest_code(value.low / scale.low), nearest_code(value.low / scale.high));
    const float most = greater(nearest_code(value.high / scale.low), nearest_code(value.high / scale.high));
    result.low = greater(result.low, lesser(least * scale.low, least * scale.high));
    result.mid = nearest_code(value.mid / scale.mid) * scale.mid;
    result.high = lesser(result.high, greater(most * scale.low, most * scale.high));
    result.include(result.mid);
    return result;
  }

 private:
  // Whatever the scale, rounding moves a value by half a step at most, keeps its sign, and never doubles it.
  Interval within_half_step(const Interval& value, const Interval& scale) const {
    const float half_step =
        greater(value.largest() * grid_.relative_half_step(), scale.high * grid_.half_step(0));
    const float clip = ceiling_ * scale.low;
    return {greater(lesser(value.low - half_step, clip), lesser(2 * value.low, 0.0F)), value.mid,
            lesser(greater(value.high + half_step, -clip), greater(2 * value.high, 0.0F))};
  }

  float nearest_code(float quotient) const {
    return grid_.nearest(lesser(greater(quotient, -ceiling_), ceiling_));
  }
  float code(float value, float scale) const {
    const float nearest = nearest_code(value / scale);
    return scale == 0 ? 0 : nearest;
  }

  Grid grid_;
  float ceiling_;
};

// `error` is the quotient's, relatively.
MOECHECK_INTERVAL_LOOP
void round_group(ElementRounder rounder, Interval scale, bool discrete, float error,
                 std::span<Interval> values) {
  for (Interval& value : values) value = value.widened(error * value.largest());
  if (discrete) {
    for (Interval& value : values) value = rounder.under_ends(value, scale).with_fp32_error();
  } else if (scale.low > 0 && scale.finite()) {
    for (Interval& value : values) value = rounder.under_positive_range(value, scale).with_fp32_error();
  } else {
    for (Interval& value : values) value = rounder.under_range(value, scale).with_fp32_error();
  }
}

// Magnitudes are ordered as their bits are, and only those of integers may be taken in any order. A NaN is
// left out.
MOECHECK_INTERVAL_LOOP
Interval largest_of(std::span<const Interval> values) {
  const auto bits = [](float magnitude) { return float_bits(magnitude > 0 ? magnitude : 0); };
  int32_t low = 0;
  int32_t mid = 0;
  int32_t high = 0;
  for (const Interval& value : values) {
    const Interval magnitude = magnitude_of(value);
    low = greater(low, bits(magnitude.low));
    mid = greater(mid, bits(magnitude.mid));
    high = greater(high, bits(magnitude.high));
  }
  return {bits_float(low), bits_float(mid), bits_float(high)};
}

}  // namespace

Interval largest_magnitude(std::span<const Interval> values) { return largest_of(values); }

void quantize_intervals(const InputQuantizer& quantizer, const Interval& tensor_amax, int64_t cols,
                        std::span<Interval> values) {
  if (!quantizer.active() || values.empty()) return;
  const Groups groups(quantizer.quantization, cols, values.size());
  ScaleRange scale_of(quantizer, tensor_amax);
  const ElementRounder rounder(*quantizer.quantization.element, scale_of.fields().qmax);
  const QuantizerFields& fields = scale_of.fields();
  const float quotient_error = kFewUlps + Grid(*fields.product).relative_half_step();
  const bool ties_to_even = fields.rounding == Rounding::NearestEven && fields.product == &kF32;
  for (int64_t group = 0; group < groups.count; ++group) {
    scale_of.enter(groups, values, group);
    const Interval scale = scale_of(largest_magnitude(groups.of(values, group)));
    const bool discrete = only_ends(scale, quantizer);
    // Dividing by a power of two is exact on any device, so there a tie has one answer.
    const bool exact = discrete && ties_to_even && is_power_of_two(scale.low) && is_power_of_two(scale.high);
    round_group(rounder, scale, discrete, exact ? 0 : quotient_error, groups.of(values, group));
  }
}

void quantize_intervals(const ExtraQuantization& extra, int64_t cols, std::span<Interval> values) {
  const Quantization target = find_scheme(extra.scheme).activations;
  if (!extra.variant.empty()) return quantize_intervals({target, extra.variant}, {}, cols, values);
  const std::vector<Interval> original(values.begin(), values.end());
  std::vector<InputQuantizer> tried;
  for (const std::string& variant : legal_quantizers(target, false)) {
    const InputQuantizer quantizer{target, variant};
    const auto covers = [&](const InputQuantizer& other) {
      return same_grid(other, quantizer, {}, cols, original);
    };
    if (std::ranges::any_of(tried, covers)) continue;
    tried.push_back(quantizer);
    std::vector<Interval> quantized = original;
    quantize_intervals(quantizer, {}, cols, quantized);
    for (size_t i = 0; i < values.size(); ++i) values[i].include(quantized[i]);
  }
}

bool same_grid(const InputQuantizer& a, const InputQuantizer& b, const Interval& tensor_amax, int64_t cols,
               std::span<const Interval> values) {
  if (a.variant == b.variant || values.empty()) return true;
  ScaleRange first(a, tensor_amax);
  ScaleRange second(b, tensor_amax);
  if (first.fields().qmax != second.fields().qmax) return false;
  const Groups groups(a.quantization, cols, values.size());
  const auto near = [](float x, float y) { return std::fabs(x - y) <= kFewUlps / 2 * x; };
  for (int64_t group = 0; group < groups.count; ++group) {
    first.enter(groups, values, group);
    second.enter(groups, values, group);
    const Interval amax = largest_magnitude(groups.of(values, group));
    if (amax.high < kAsGoodAsZero) continue;
    const Interval x = first(amax);
    const Interval y = second(amax);
    if (!near(x.low, y.low) || !near(x.mid, y.mid) || !near(x.high, y.high)) return false;
  }
  return true;
}

}  // namespace moecheck
