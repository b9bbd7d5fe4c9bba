#include <algorithm>
#include <cmath>

#include "cases/generate/dense.h"
#include "reference/core/parallel.h"
#include "reference/formats/codec.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

constexpr int64_t kTokensPerTask = 16;
constexpr int64_t kGainBlock = 32;

// Heavy-tailed values whose size differs by row and by block, with an RMS near `size`.
void fill_heavy(Random random, float size, std::span<float> row) {
  const Random values = random.of("values");
  const Random blocks = random.of("blocks");
  const float row_gain = 0.75F * size * random.gain(0);
  for (int64_t begin = 0; begin < std::ssize(row); begin += kGainBlock) {
    const float gain = row_gain * blocks.gain(begin / kGainBlock);
    const int64_t end = std::min(begin + kGainBlock, std::ssize(row));
    for (int64_t i = begin; i < end; ++i) row[i] = gain * values.heavy(i);
  }
}

// The rows of x, before they are rounded.
class TokenRows {
 public:
  explicit TokenRows(const CaseLine& line)
      : line_(line),
        stream_(token_stream(line).of("x")),
        channels_(weight_stream(line).of("channels")),
        group_(line.scheme.activations.blocked() ? line.scheme.activations.block_cols : 128) {}

  void fill(int64_t token, int64_t draw, std::span<float> row) const {
    const Random random = line_.data == Data::Repeated ? stream_[token % 3][draw] : stream_[token][draw];
    switch (line_.data) {
      case Data::Normal:
        for (int64_t i = 0; i < std::ssize(row); ++i) row[i] = random.normal(i) * normal_size(line_);
        return;
      case Data::Constant:
        // Whole tokens lie in the negative tail of the activation, where larger values would hide its errors.
        std::ranges::fill(row, random.gain(0) * (token % 2 == 0 ? 1.0F : -2.0F));
        return;
      case Data::LowRank:
        for (int64_t i = 0; i < std::ssize(row); ++i) {
          row[i] = 0.7F * (random.normal(0) * channels_.heavy(2 * i) +
                           random.normal(1) * channels_.heavy(2 * i + 1));
        }
        return;
      case Data::Ties:
        fill_ties(random, row);
        return;
      default:
        fill_heavy(random, 1, row);
        if (line_.data != Data::Dense) distort(token, random.of("distortion"), row);
    }
  }

  static float normal_size(const CaseLine& line) {
    return line.x_std > 0 ? static_cast<float>(line.x_std) : 1;
  }

 private:
  void distort(int64_t token, Random random, std::span<float> row) const {
    for (int64_t i = 0; i < std::ssize(row); ++i) {
      const int64_t group = i / group_;
      if (line_.data == Data::Outliers) row[i] *= channels_.one_in(i, 64) ? 8.0F : 0.25F;
      if (line_.data == Data::Means) row[i] += 0.5F;
      if (line_.data == Data::Wide) row[i] = std::ldexp(row[i], -wide_depth(line_.scheme, i));
      if (line_.data == Data::Tiny) row[i] = std::ldexp(row[i], -tiny_depth(token, random, group));
      if (line_.data == Data::Zeros && (token % 4 == 1 || (token % 4 == 2 && random.one_in(group, 2))))
        row[i] = 0;
      // Values just under a power of two, which a scale that is rounded down clips.
      if (line_.data == Data::Saturating && i % group_ == group % group_) {
        row[i] = random.sign(group) * (5 + 3 * random.uniform(group));
      }
    }
  }

  // Whole tokens and single groups, around the sizes at which an e4m3 scale turns subnormal and then 0. The
  // quantizer alone also gets groups below every floor that its variants put under a scale.
  int tiny_depth(int64_t token, Random random, int64_t group) const {
    const auto draw = static_cast<int>(random.below(group, 64));
    if (line_.op == Op::Quantize && draw >= 60) return 25 * (draw - 59);
    return token % 3 == 1 || draw < 24 ? 10 + draw % 8 : 0;
  }

  // Each group holds the format's largest value times a power of two, which becomes its scale, among values
  // half way between two codes.
  void fill_ties(Random random, std::span<float> row) const {
    const Quantization& quantization = line_.scheme.activations;
    const Format& element = *quantization.element;
    if (!quantization.scaled()) return fill_heavy(random, 1, row);
    const float largest = max_value(element);
    const int64_t top_code = encode(element, largest);
    const int64_t group = quantization.blocked() ? quantization.block_cols : std::ssize(row);
    const Random scales = random.of("scales");
    for (int64_t i = 0; i < std::ssize(row); ++i) {
      const auto code = static_cast<uint32_t>(random.below(i, top_code));
      const bool holds_amax = i % group == (i / group) % std::min(group, std::ssize(row) - i / group * group);
      const float value = holds_amax ? largest : (decode(element, code) + decode(element, code + 1)) / 2;
      const int step = quantization.per_tensor() ? 0 : static_cast<int>(scales.below(i / group, 3));
      row[i] = random.sign(i) * std::ldexp(value, 1 - std::ilogb(largest) - step);
    }
  }

  const CaseLine& line_;
  Random stream_;
  Random channels_;
  int64_t group_;
};

// A tensor of `dtype` whose rows are made by fill(row index, values), so that it is never held as floats.
template <typename Fill>
Tensor make_rows(const Format& dtype, int64_t rows, int64_t cols, const Fill& fill) {
  const Tensor tensor = Tensor::uninitialized(dtype.storage, {rows, cols});
  parallel_for(ceil_div(rows, kTokensPerTask), [&](int64_t task) {
    std::vector<float> values(cols);
    for (int64_t row = task * kTokensPerTask; row < std::min(rows, (task + 1) * kTokensPerTask); ++row) {
      fill(row, std::span(values));
      encode_run(dtype, values, tensor[row].mutable_bytes().data());
    }
  });
  return tensor;
}

Tensor make_tokens(const CaseLine& line, std::span<const int64_t> draws, std::optional<float> static_scale) {
  const Format& dtype = *line.scheme.dtype;
  // A quantizer alone is judged code by code, and needs its ties.
  const bool keeps_ties = line.op != Op::MoeLayer || line.data == Data::Ties;
  const bool one_group = line.scheme.activations.per_tensor() && !static_scale;
  const TokenRows rows(line);
  Tensor x = make_rows(dtype, line.tokens, line.hidden, [&](int64_t token, std::span<float> row) {
    rows.fill(token, draws.empty() ? 0 : draws[token], row);
    round_all(dtype, row);
    if (!keeps_ties && !one_group) move_off_ties(row, line.scheme, static_scale);
  });
  if (keeps_ties || !one_group) return x;
  std::vector<float> values = to_floats(x);
  move_off_ties(values, line.scheme, static_scale);
  return encode_all(dtype, x.shape(), values);
}

}  // namespace

float static_scale_for(const Quantization& activations, float peak) {
  return peak /
         (max_value(*activations.element) * (activations.global_scale ? max_value(*activations.scale) : 1));
}

float dense_x_scale(const CaseLine& line) {
  const Quantization& activations = line.scheme.activations;
  if (line.data == Data::Ties) {
    return std::ldexp(1.0F,
                      1 - std::ilogb(max_value(*activations.element)) - (activations.global_scale ? 6 : 0));
  }
  float peak = line.data == Data::Saturating ? 2 : 16;
  if (line.data == Data::Outliers) peak = 64;
  if (line.data == Data::Normal) peak = 8 * TokenRows::normal_size(line);
  return static_scale_for(activations, peak * weight_stream(line).of("x_scale").gain(0));
}

Tensor dense_tokens(const CaseLine& line, std::span<const int64_t> draws) {
  return make_tokens(line, draws, line.static_scales ? std::optional(dense_x_scale(line)) : std::nullopt);
}

Tensor generate_tokens(const Scheme& scheme, int64_t tokens, int64_t hidden, int64_t seed,
                       std::optional<float> static_scale) {
  check_token_sizes(tokens, hidden);
  return make_tokens({.scheme = scheme, .hidden = hidden, .tokens = tokens, .seed = seed}, {}, static_scale);
}

Tensor activation_input(const CaseLine& line) {
  const Format& dtype = *line.scheme.dtype;
  const int64_t width = line.intermediate;
  const int64_t cols = line.activation.gated ? 2 * width : width;
  const Random stream = token_stream(line).of("z");
  return make_rows(dtype, line.tokens, cols, [&](int64_t token, std::span<float> row) {
    const std::span<float> gate = row.first(width);
    const std::span<float> up = row.subspan(width);
    fill_heavy(stream[token][0], 2 * gate_deviation(line.activation), gate);
    fill_heavy(stream[token][1], 2 * up_deviation(line.activation), up);
    if (line.data != Data::Exhaustive) return;
    // Every finite value as g, first with u = 1, which leaves f(g) bare.
    for (int64_t i = 0; i < width; ++i) {
      const int64_t index = token * width + i;
      const float value = decode(dtype, index % kSixteenBitCodes);
      gate[i] = std::isfinite(value) ? value : 0;
      if (!up.empty() && index < kSixteenBitCodes) up[i] = 1;
    }
  });
}

}  // namespace moecheck
