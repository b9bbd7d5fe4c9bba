#include <algorithm>
#include <cmath>
#include <cstring>

#include "cases/generate/dense.h"
#include "cases/generate/palette.h"
#include "reference/formats/codec.h"

namespace moecheck {
namespace {

constexpr uint8_t kMiddleCode = 8;  // of unsigned 4-bit weights
// A scaled 16-bit row is at least 2^-8 in size and its blocks 2^-9, and codes are kept so far above the
// subnormals that adding to their exponents stays a multiplication.
constexpr float kLeastRowGain = 0x1p-8F;

bool has_gains(Data data) { return data != Data::Normal && data != Data::Constant; }

// What the matrices of one part have in common, whichever expert they belong to.
struct DenseStyle {
  Scheme scheme;  // the layer's
  Quantization quantization;
  Data data;
  float base_scale;  // from the deviation of the palette to that of the values
  Palette palette;
};

float usual_code_deviation(const Format& element) {
  if (element.bits == 4) return element.kind == FormatKind::Float ? 2.5F : 3.0F;
  return max_value(element) / (element.kind == FormatKind::Float ? 5.0F : 4.0F);
}

DenseStyle make_style(const CaseLine& line, const Quantization& quantization, Distribution distribution,
                      float deviation, Random random) {
  const Format& element = *quantization.element;
  const bool gains = has_gains(line.data);
  float base_scale = gains ? deviation : 1;
  float least = 0;
  if (quantization.scaled()) {
    base_scale = deviation / usual_code_deviation(element);
    if (!quantization.global_scale) base_scale = round_to(*quantization.scale, base_scale);
  } else if (gains) {
    least = std::ldexp(1.0F, std::max(element.min_exponent() + 9, -14));
  }
  const float code_deviation = base_scale > 0 ? deviation / base_scale : 0;
  return {line.scheme, quantization, line.data, base_scale,
          Palette(element, distribution, code_deviation, least, random)};
}

class DenseMatrix final : public MatrixRecipe {
 public:
  // Matrices with the same `scale_stream` and style have the same tensor scale.
  DenseMatrix(const DenseStyle& style, Part part, int64_t expert, Random random, Random scale_stream)
      : style_(style),
        part_(part),
        expert_(expert),
        gain_(has_gains(style.data) ? std::sqrt(scale_stream.gain(0) * scale_stream.gain(1)) : 1),
        codes_(random.of("codes")),
        rows_(random.of("rows")),
        blocks_(random.of("blocks")),
        zeros_(random.of("zeros")),
        biases_(random.of("biases")) {}

  float tensor_scale() const override { return style_.base_scale * gain_ / block_scale_centre(); }

  void scales(int64_t row, int64_t first_block, std::span<float> scales) const override {
    const Quantization& quantization = style_.quantization;
    const float base = quantization.global_scale ? block_scale_centre() : style_.base_scale * gain_;
    std::ranges::fill(scales, base * row_gain(row));
    if (!has_gains(style_.data) || !quantization.blocked()) return;
    const Random blocks = blocks_[row];
    for (int64_t i = 0; i < std::ssize(scales); ++i) scales[i] *= blocks.gain(first_block + i);
    if (style_.data != Data::Wide && style_.data != Data::Tiny) return;
    for (int64_t i = 0; i < std::ssize(scales); ++i) {
      const int64_t block = first_block + i;
      const int tiny = zeros_[row].one_in(block, 4) ? -13 : 0;
      scales[i] = std::ldexp(scales[i], style_.data == Data::Tiny
                                            ? tiny
                                            : wide_depth(style_.scheme, block * quantization.block_cols));
    }
  }

  uint8_t zero_point(int64_t row, int64_t block) const override {
    if (!has_gains(style_.data) || is_zero(row)) return kMiddleCode;
    const int64_t draw = zeros_[row].below(block, 128);  // near the middle, and now and then anywhere
    return static_cast<uint8_t>(draw < 16 ? draw : kMiddleCode - 2 + draw % 4);
  }

  void codes(int64_t row, int64_t first_col, int64_t cols, std::byte* codes) const override {
    const Format& element = *style_.quantization.element;
    const int64_t bytes = stored_bytes(element, cols);
    if (is_zero(row)) {
      std::memset(codes, element.kind == FormatKind::Unsigned ? kMiddleCode * 0x11 : 0, bytes);
      return;
    }
    const int64_t pattern = style_.data == Data::LowRank ? row % 4 : row;
    style_.palette.fill(codes_[pattern], stored_bytes(element, first_col), bytes, codes);
    if (!style_.quantization.scaled() && has_gains(style_.data)) scale_codes(row, first_col, cols, codes);
  }

  float bias(int64_t row) const override {
    return biases_.normal(row) * (style_.data == Data::Normal ? 1.0F : 0.5F);
  }

 private:
  // Where block scales sit in their own format, under a global one.
  float block_scale_centre() const {
    if (!style_.quantization.global_scale) return 1;
    return style_.data == Data::Wide ? 1.5F : 64;
  }

  bool is_zero(int64_t row) const {
    if (style_.data != Data::Zeros) return false;
    if (part_ == Part::Down) return row % 16 == 5;
    return expert_ % 4 == 1 || (expert_ % 4 == 2 && row % 256 < 128);
  }

  float row_gain(int64_t row) const {
    if (!has_gains(style_.data)) return 1;
    float gain = std::sqrt(rows_.gain(2 * row) * rows_.gain(2 * row + 1));
    if (part_ != Part::Up) return gain;
    if (style_.data == Data::Outliers && row % 61 == 7) gain *= 8;
    return style_.data == Data::Wide ? std::ldexp(gain, -wide_depth(style_.scheme, row)) : gain;
  }

  // 16-bit weights have no scales, so the gains of the row and of each 64 columns are added to the codes.
  void scale_codes(int64_t row, int64_t first_col, int64_t cols, std::byte* codes) const {
    const Format& element = *style_.quantization.element;
    float gain = style_.base_scale * gain_ * row_gain(row);
    if (&element == &kFp16) gain = std::max(gain, kLeastRowGain);
    const int64_t binade = int64_t{1} << element.mantissa_bits;
    const int64_t row_offset = int64_t{encode(element, gain)} - encode(element, 1) - binade;
    const Random blocks = blocks_[row];
    constexpr int64_t kBlock = 64;
    for (int64_t col = first_col, end = first_col + cols; col < end;) {
      const int64_t count = std::min(kBlock - col % kBlock, end - col);
      int64_t offset = row_offset + blocks.below(col / kBlock, 2 * binade);
      if (style_.data == Data::Wide) offset += binade * wide_depth(style_.scheme, col);
      auto* values = reinterpret_cast<uint16_t*>(codes) + (col - first_col);
      const auto add = [&](int64_t length) {
        for (int64_t i = 0; i < length; ++i) values[i] += static_cast<uint16_t>(offset);
      };
      if (count == kBlock) {
        add(kBlock);  // a constant length, which compilers vectorize
      } else {
        add(count);
      }
      col += count;
    }
  }

  const DenseStyle& style_;
  Part part_;
  int64_t expert_;
  float gain_;
  Random codes_;
  Random rows_;
  Random blocks_;
  Random zeros_;
  Random biases_;
};

Distribution distribution_of(Data data) {
  switch (data) {
    case Data::Normal:
      return Distribution::Normal;
    case Data::Means:
      return Distribution::Shifted;
    case Data::Constant:
      return Distribution::Constant;
    default:
      return Distribution::Heavy;
  }
}

// How many times larger than one of its terms a sum of `terms` is.
float growth(Data data, int64_t terms) {
  const auto count = static_cast<float>(terms);
  if (data == Data::Constant) return count;
  return data == Data::Means ? std::sqrt(count) + count / 4 : std::sqrt(count);
}

// About the RMS of h.
float act_size(const Activation& activation, float gate, float up) {
  const auto first = static_cast<float>(std::fabs(gate_factor(activation, gate)));
  const auto second = static_cast<float>(
      activation.gated ? std::max(std::fabs(up_factor(activation, up)), std::fabs(up_factor(activation, -up)))
                       : 1);
  return std::clamp(first * second, 0x1p-40F, 0x1p40F);
}

class DenseLayer final : public LayerRecipe {
 public:
  explicit DenseLayer(const CaseLine& line) : line_(line), random_(weight_stream(line)) {
    const float inputs = growth(line.data, line.hidden);
    float gate = gate_deviation(line.activation) / inputs;
    float up = up_deviation(line.activation) / inputs;
    float x_size = 1;
    if (line.data == Data::Normal) {
      gate = up = line.w13_std > 0 ? static_cast<float>(line.w13_std) : 1 / inputs;
      if (line.x_std > 0) x_size = static_cast<float>(line.x_std);
    }
    act_size_ = act_size(line.activation, gate * inputs * x_size, up * inputs * x_size);
    add_styles(line.scheme.weights, gate, up, line.intermediate);
    if (const std::optional<Scheme> shared = shared_scheme_of(line)) {
      add_styles(shared->weights, gate, up, shared_width(line));
    }
  }

  std::unique_ptr<MatrixRecipe> matrix(int64_t expert, Part part) const override {
    const DenseStyle* styles = &styles_[expert == line_.experts ? 3 : 0];
    const bool one_scale =
        part == Part::Up && styles->quantization.takes_static_scale() && !line_.split_scales;
    const auto own = static_cast<int>(part);
    const int scaled_as = one_scale ? static_cast<int>(Part::Gate) : own;
    return std::make_unique<DenseMatrix>(styles[scaled_as], part, expert, random_[expert][own],
                                         random_[expert][scaled_as].of("gain"));
  }

  Tensor x() const override { return dense_tokens(line_); }
  float x_scale() const override { return dense_x_scale(line_); }
  float act_scale() const override {
    const float headroom = line_.data == Data::Saturating ? 2 : 48;
    return static_scale_for(line_.scheme.activations, headroom * act_size_ * random_.of("act_scale").gain(0));
  }

  std::vector<float> shared_gate() const override {
    std::vector<float> gate(line_.hidden);
    const Random random = random_.of("shared_gate");
    for (int64_t i = 0; i < line_.hidden; ++i) gate[i] = random.normal(i) / growth(Data::Dense, line_.hidden);
    return gate;
  }

 private:
  void add_styles(const Quantization& weights, float gate, float up, int64_t channels) {
    float down = 1 / growth(line_.data, channels);
    if (line_.data != Data::Normal) down /= act_size_;
    if (line_.w2_std > 0) down = static_cast<float>(line_.w2_std);
    for (const float deviation : {gate, up, down}) {
      styles_.push_back(make_style(line_, weights, distribution_of(line_.data), deviation,
                                   random_.of("palette")[std::ssize(styles_)]));
    }
  }

  CaseLine line_;
  Random random_;
  float act_size_ = 1;
  std::vector<DenseStyle> styles_;  // by part, for the routed experts and then the shared one
};

void write_operand(const DenseStyle& style, Part part, Random random, const Window& window,
                   const std::string& name, const TensorMap& tensors) {
  const DenseMatrix matrix(style, part, 0, random, random.of("gain"));
  write_matrices(std::array<const MatrixRecipe*, 1>{&matrix}, style.quantization, window, name, tensors);
}

}  // namespace

std::shared_ptr<const LayerRecipe> dense_layer(const CaseLine& line) {
  return std::make_shared<DenseLayer>(line);
}

void write_dense_operands(const CaseLine& line, const TensorMap& tensors) {
  const bool cancelling = line.data == Data::Cancelling;
  const Distribution usual = distribution_of(line.data);
  const Random tokens = token_stream(line);
  const Random weights = weight_stream(line);
  write_operand(
      make_style(line, line.scheme.activations, cancelling ? Distribution::Paired : usual, 1, tokens),
      Part::Down, tokens, {0, line.tokens, 0, line.hidden}, "a", tensors);
  write_operand(make_style(line, line.scheme.weights, cancelling ? Distribution::Opposed : usual,
                           1 / growth(line.data, line.hidden), weights),
                Part::Down, weights, {0, line.intermediate, 0, line.hidden}, "b", tensors);
}

float gate_deviation(const Activation& activation) {
  const float bend = activation.kind == ActivationKind::Situ ? std::fabs(activation.alpha) : 0;
  return std::clamp(std::max(bend, activation.limit.value_or(0)) / 2, 1.25F, 16.0F);
}

float up_deviation(const Activation& activation) {
  const float bend = activation.kind == ActivationKind::Situ ? std::fabs(activation.beta) : 0;
  return std::clamp(std::max(bend, activation.limit.value_or(0)) / 2, 0.75F, 16.0F);
}

int wide_depth(const Scheme& scheme, int64_t channel) {
  const Quantization& weights = scheme.weights;
  const bool has_range =
      scheme.dtype == &kBf16 && !weights.global_scale && (weights.blocked() || !weights.scaled());
  const int64_t span = round_up(64, std::max<int64_t>(weights.block_cols, 1));
  return static_cast<int>(channel / span * 2 % 3) * (has_range ? 8 : 3);
}

}  // namespace moecheck
