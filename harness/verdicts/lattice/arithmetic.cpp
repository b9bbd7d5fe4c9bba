#include "harness/verdicts/lattice/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "cases/generate/granule.h"
#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kScaleNoise = 0x1p-22F;  // of a scale that is rounded, and of the products by it
constexpr double kNegligible = 0x1p-40;  // what a closed gate lets through
constexpr float kTensorRange = 64;       // by which a tensor's largest value may exceed a part's
constexpr int64_t kRowsPerTask = 32;

// Subnormals do not count, since a kernel may flush them.
bool in_range(const Format& format, double least, double most) {
  static const double kLeastFp16 = std::ldexp(1.0, kFp16.min_exponent());
  // Short of fp32's own range, so that scales have room.
  return &format == &kFp16 ? least >= kLeastFp16 && most <= 65504 : least >= 0x1p-100 && most <= 0x1p100;
}

bool holds_exactly(const Format& dtype, float value) {
  const double size = std::fabs(value);
  return in_range(dtype, size, size) && size < granule(size) * (2 << dtype.mantissa_bits);
}

bool has_exact_scales(const Matrix& matrix) {
  const auto exact = [](float scale) {
    return scale == 0 || (std::isnormal(scale) && granule(scale) == scale);
  };
  return std::ranges::all_of(matrix.row_scale, exact) &&
         (!matrix.block_scale ||
          std::ranges::all_of(decode_all(*matrix.scale_format, matrix.block_scale), exact));
}

// A bit for each column that is not zero.
using Support = std::vector<uint64_t>;

template <typename Value, typename Test>
Support support_of(std::span<const Value> row, Test is_zero) {
  // A byte for each column lets the compiler vectorize, and this product gathers eight bytes' low bits.
  constexpr uint64_t kGather = 0x0102040810204080;
  static_assert(std::endian::native == std::endian::little);
  Support support(ceil_div(std::ssize(row), 64));
  for (size_t word = 0; word < support.size(); ++word) {
    const std::span<const Value> part = row.subspan(word * 64, std::min<size_t>(64, row.size() - word * 64));
    std::array<uint8_t, 64> flags{};
    for (size_t col = 0; col < part.size(); ++col) flags[col] = !is_zero(part[col]);
    const auto octets = std::bit_cast<std::array<uint64_t, 8>>(flags);
    for (size_t i = 0; i < octets.size(); ++i) support[word] |= octets[i] * kGather >> 56 << 8 * i;
  }
  return support;
}

// Nothing for a row that is not all known.
std::vector<std::optional<Support>> supports_of(std::span<const Certain> values, int64_t cols) {
  std::vector<std::optional<Support>> supports(values.size() / cols);
  for (int64_t row = 0; row < std::ssize(supports); ++row) {
    const std::span<const Certain> entries = values.subspan(row * cols, cols);
    if (std::ranges::all_of(entries, &Certain::known))
      supports[row] = support_of(entries, [](const Certain& entry) { return entry.is_zero(); });
  }
  return supports;
}

struct WeightRow {
  std::span<const float> values;
  Support support;
  bool finite = true;
};

// `values` is room for the row.
WeightRow weight_row(const Matrix& weights, int64_t index, std::span<float> values) {
  dequantize_row(weights, index, values);
  uint32_t largest = 0;  // as bits, where NaN is above infinity
  for (const float value : values) largest = std::max(largest, std::bit_cast<uint32_t>(std::fabs(value)));
  return {values, support_of<float>(values, [](float value) { return value == 0; }),
          std::isfinite(std::bit_cast<float>(largest))};
}

[[gnu::flatten]] Tally tally_row(const Certain* a, const Support& support, const WeightRow& b,
                                 const Format& dtype, const Accumulator& accumulator) {
  // A sum that does not fit never will again, so it is enough to look now and then.
  constexpr int kTermsBetweenChecks = 8;
  Tally tally;
  int terms = 0;
  for (size_t word = 0; word < support.size(); ++word) {
    for (uint64_t both = support[word] & b.support[word]; both != 0; both &= both - 1) {
      const size_t col = word * 64 + std::countr_zero(both);
      const float weight = b.values[col];
      if (!holds_exactly(dtype, weight)) return {.noise = kInfinity};
      tally.add(double{a[col].value} * weight, double{a[col].noise} * std::fabs(weight));
      if (++terms % kTermsBetweenChecks == 0 && !tally.fits(accumulator)) return {.noise = kInfinity};
    }
  }
  return terms == 0 || tally.fits(accumulator) ? tally : Tally{.noise = kInfinity};
}

// Answers, and remembers, whether every quantizer keeps a value in a group with a given largest magnitude.
class Survival {
 public:
  Survival(std::vector<GroupQuantizer> quantizers, float noise)
      : quantizers_(std::move(quantizers)), noise_(noise) {}

  // For a quantizer whose global scale comes from the row.
  void enter_row(float amax) {
    if (std::exchange(row_amax_, amax) == amax) return;
    for (GroupQuantizer& quantizer : quantizers_) quantizer = quantizer.with_tensor_amax(amax);
    answers_.clear();
  }

  bool keeps(float value, float amax) {
    const uint64_t key = uint64_t{std::bit_cast<uint32_t>(value)} << 32 | std::bit_cast<uint32_t>(amax);
    const auto [entry, is_new] = answers_.try_emplace(key, true);
    if (!is_new) return entry->second;
    for (const GroupQuantizer& quantizer : quantizers_) {
      for (const float factor : {1 - noise_, 1.0F, 1 + noise_}) {
        const float back = quantizer.round_trip(value * factor, quantizer.scale_for(amax * factor));
        if (!(std::fabs(back - value) <= std::fabs(value) * (noise_ + 2 * kScaleNoise)))
          entry->second = false;
      }
    }
    return entry->second;
  }

 private:
  std::vector<GroupQuantizer> quantizers_;
  float noise_;
  float row_amax_ = 0;
  std::unordered_map<uint64_t, bool> answers_;
};

float largest_of(std::span<const Certain> values) {
  float largest = 0;
  for (const Certain& entry : values)
    largest = std::max(largest, entry.known() ? std::fabs(entry.value) : kInfinity);
  return largest;
}

}  // namespace

Certain snap(const Format& dtype, double value, double noise) {
  if (!std::isfinite(value) || !std::isfinite(noise)) return Certain::unknown();
  if (std::fabs(value) < kNegligible) return {0, static_cast<float>(std::fabs(value) + noise)};
  const float nearest = round_to(dtype, value);
  const double size = std::fabs(nearest);
  noise += std::fabs(value - nearest);
  if (!in_range(dtype, size, size) || noise * (8 << dtype.mantissa_bits) > size) return Certain::unknown();
  return {nearest, static_cast<float>(noise)};
}

Certain product(const Format& dtype, Certain a, Certain b) {
  if (!a.known() || !b.known()) return Certain::unknown();
  const double noise =
      double{a.noise} * (std::fabs(b.value) + b.noise) + double{b.noise} * std::fabs(a.value);
  return snap(dtype, double{a.value} * b.value, noise);
}

void Tally::add(double term, double term_noise) {
  noise += static_cast<float>(term_noise);
  if (term == 0) return;
  // Each is the term's size or 0, with no branch on a sign that cannot be predicted.
  positive += static_cast<float>((std::fabs(term) + term) / 2);
  negative += static_cast<float>((std::fabs(term) - term) / 2);
  granule = std::min(granule, static_cast<float>(moecheck::granule(term)));
}

void Tally::add(const Tally& other) {
  positive += other.positive;
  negative += other.negative;
  granule = std::min(granule, other.granule);
  noise += other.noise;
}

Tally Tally::times(Certain factor) const {
  if (!factor.known() || noise == kInfinity) return {.noise = kInfinity};
  const float size = std::fabs(factor.value);
  const float spread = noise * (size + factor.noise) + mass() * factor.noise;
  if (size == 0) return {.noise = spread};
  Tally result{positive * size, negative * size, granule * static_cast<float>(moecheck::granule(size)),
               spread};
  if (factor.value < 0) std::swap(result.positive, result.negative);
  return result;
}

bool Tally::fits(const Accumulator& accumulator) const {
  const float most = std::max(positive, negative);
  return noise < kInfinity && most <= granule * static_cast<float>(1 << accumulator.bits) &&
         in_range(*accumulator.range, granule, most);
}

Certain Tally::total(const Accumulator& accumulator) const {
  if (!fits(accumulator)) return Certain::unknown();
  // Noisy terms are rounded as they are added, in fp32.
  return {positive - negative, noise > 0 ? noise + mass() * 0x1p-23F : 0};
}

std::vector<Tally> tally_products(std::span<const Certain> a, const Matrix& b, const Format& dtype,
                                  const Accumulator& accumulator) {
  const auto support = supports_of(a, b.cols);
  std::vector<Tally> sums(support.size() * b.rows, {.noise = kInfinity});
  if (!has_exact_scales(b) || std::ranges::none_of(support, [](const auto& row) { return row.has_value(); }))
    return sums;
  const int64_t elements = kRowsPerTask * (b.cols + std::ssize(support));
  parallel_rows(ceil_div(b.rows, kRowsPerTask), elements, [&](int64_t task) {
    const int64_t first = task * kRowsPerTask;
    std::vector<WeightRow> rows;
    thread_local std::vector<float> panel;
    panel.resize(kRowsPerTask * b.cols);
    for (int64_t i = 0; i < std::min(kRowsPerTask, b.rows - first); ++i)
      rows.push_back(weight_row(b, first + i, std::span(panel).subspan(i * b.cols, b.cols)));
    // The tokens are the outer loop, since there may be too many for the cache.
    for (int64_t m = 0; m < std::ssize(support); ++m) {
      if (!support[m]) continue;
      for (int64_t i = 0; i < std::ssize(rows); ++i) {
        if (rows[i].finite)
          sums[m * b.rows + first + i] = tally_row(&a[m * b.cols], *support[m], rows[i], dtype, accumulator);
      }
    }
  });
  return sums;
}

std::vector<Certain> certain_values(const Matrix& matrix, const Format& dtype) {
  std::vector<Certain> values(matrix.rows * matrix.cols, Certain::unknown());
  if (!has_exact_scales(matrix)) return values;
  std::ranges::transform(to_floats(dequantize(matrix)), values.begin(), [&](float value) {
    return value == 0 || holds_exactly(dtype, value) ? Certain{value} : Certain::unknown();
  });
  return values;
}

QuantizationStep::QuantizationStep(const Quantization& quantization, std::vector<std::string> variants,
                                   std::optional<float> static_scale)
    : quantization_(quantization),
      variants_(std::move(variants)),
      static_scale_(quantization.takes_static_scale() ? static_scale : std::nullopt) {
  if (!quantization.scaled()) variants_.clear();
  std::erase(variants_, "none");
}

void QuantizationStep::apply(std::span<Certain> rows, int64_t cols) {
  if (variants_.empty()) return;
  const float largest = largest_of(rows);
  if (spans_calls()) largest_.push_back(largest);
  if (spans_calls() && largest == kInfinity) return;

  float noise = 0;  // the largest, relatively: a dynamic scale passes it on to its group
  for (const Certain& entry : rows) {
    if (entry.known() && entry.value != 0) noise = std::max(noise, entry.noise / std::fabs(entry.value));
  }
  std::vector<GroupQuantizer> quantizers;
  for (const std::string& variant : variants_) {
    quantizers.emplace_back(quantization_, variant, static_scale_, spans_calls() ? largest : 0);
    if (spans_calls()) quantizers.emplace_back(quantization_, variant, static_scale_, largest * kTensorRange);
  }
  Survival survival(std::move(quantizers), noise);
  const float noise_after = quantization_.scale == &kE8m0 ? 0 : noise + kScaleNoise;
  const int64_t size = quantization_.blocked() ? quantization_.block_cols : cols;
  for (int64_t row = 0; row < std::ssize(rows); row += cols) {
    const float row_amax = quantization_.global_per_row ? largest_of(rows.subspan(row, cols)) : 0;
    if (row_amax < kInfinity) survival.enter_row(row_amax);
    for (int64_t col = 0; col < cols; col += size) {
      const std::span<Certain> group = rows.subspan(row + col, std::min(size, cols - col));
      const float amax = row_amax < kInfinity ? largest_of(group) : kInfinity;
      for (Certain& entry : group) {
        if (amax == kInfinity || (entry.value != 0 && !survival.keeps(entry.value, amax))) {
          entry = Certain::unknown();
        } else {
          entry.noise = entry.value == 0 ? 2 * entry.noise : std::fabs(entry.value) * noise_after;
        }
      }
    }
  }
}

bool QuantizationStep::holds() const {
  if (largest_.empty()) return true;
  const float top = std::ranges::max(largest_);
  return top < kInfinity && std::ranges::all_of(
                                largest_,
                                [&](float part) {
                                  if (part == 0) return true;
                                  const double ratio = double{top} / part;
                                  return ratio <= kTensorRange && granule(ratio) == ratio;
                                });
}

}  // namespace moecheck
