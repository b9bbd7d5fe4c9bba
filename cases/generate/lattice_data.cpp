// The tensors of a lattice, from its plan.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#include "cases/generate/lattice_plan.h"
#include "reference/formats/codec.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

// Writes the sign, or 0, of each place of a row from `first_col` on.
using Signs = std::function<void(int64_t row, int64_t first_col, std::span<float> signs)>;

// Where a matrix's non-zero values lie, and what they are.
struct Pattern {
  int64_t cols = 0;
  std::vector<float> sizes;  // each row draws one
  double per_row = 1;        // non-zeros, on average
  Signs signs;               // if set, `per_row` does not count
  bool full_width = false;   // any code of the format, in place of a power of two
  float largest = 0;         // of the sizes that share a tensor scale
  std::vector<float> biases{0};
};

void put_code(const Format& format, float value, int64_t index, std::byte* codes) {
  const uint32_t code = encode(format, value);
  if (format.packed()) {
    const int shift = static_cast<int>(index % 2) * 4;
    codes[index / 2] =
        (codes[index / 2] & ~(std::byte{0xF} << shift)) | (static_cast<std::byte>(code) << shift);
  } else {
    std::memcpy(codes + stored_bytes(format, index), &code, stored_bytes(format, 1));
  }
}

// Scales are random powers of two and the codes make up for them, so a misplaced scale shows.
class LatticeMatrix final : public MatrixRecipe {
 public:
  LatticeMatrix(const Quantization& quantization, bool zero_points, Pattern pattern, Random random,
                Random scale_stream)
      : quantization_(quantization),
        zero_points_(zero_points),
        pattern_(std::move(pattern)),
        top_code_(quantization.element->packed() ? 4 : (quantization.element == &kInt8 ? 64 : 128)),
        levels_(quantization.element->kind == FormatKind::Unsigned ? 3 : 4),
        tensor_level_(static_cast<int>(scale_stream.below(0, 4))),
        random_(random),
        scales_(random.of("scales")),
        zeros_(random.of("zeros")),
        sizes_(random.of("sizes")) {}

  float tensor_scale() const override {
    return std::ldexp(pattern_.largest / top_code_, tensor_level_ - (quantization_.global_scale ? 5 : 0));
  }

  void scales(int64_t row, int64_t first_block, std::span<float> scales) const override {
    const float global = quantization_.global_scale ? tensor_scale() : 1;
    const float base = base_scale(row) / global;
    const Random levels = scales_[row / quantization_.block_rows];
    for (int64_t i = 0; i < std::ssize(scales); ++i) scales[i] = base * level(levels, first_block + i);
  }

  uint8_t zero_point(int64_t row, int64_t block) const override {
    return static_cast<uint8_t>(zero_points_ ? 4 + zeros_[row].below(block, 8) : 8);
  }

  void codes(int64_t row, int64_t first_col, int64_t cols, std::byte* codes) const override {
    if (pattern_.signs) return signed_codes(row, first_col, cols, codes);
    zero_codes(row, first_col, cols, codes);
    // One value in each of `count` equal stretches of the row.
    const Random random = random_[row];
    const int64_t count =
        std::min(static_cast<int64_t>(pattern_.per_row + random.uniform(-1)), pattern_.cols);
    const int64_t first = first_col * count / pattern_.cols;
    for (int64_t i = first, end = first * pattern_.cols / std::max<int64_t>(count, 1);
         i < count && end < first_col + cols; ++i) {
      const int64_t begin = std::exchange(end, (i + 1) * pattern_.cols / count);
      const int64_t col = begin + random.below(i, end - begin);
      if (col < first_col || col >= first_col + cols) continue;
      float value = pattern_.full_width ? any_code(row, col) : random.sign(i) * code_size(row, col);
      if (quantization_.zero_point)
        value += static_cast<float>(zero_point(row, col / quantization_.block_cols));
      put_code(*quantization_.element, value, col - first_col, codes);
    }
  }

  float bias(int64_t row) const override {
    return pattern_.biases[random_.of("biases").below(row, std::ssize(pattern_.biases))];
  }

 private:
  void signed_codes(int64_t row, int64_t first_col, int64_t cols, std::byte* codes) const {
    std::vector<float> values(cols);
    const int64_t block = quantization_.blocked() ? quantization_.block_cols : pattern_.cols;
    pattern_.signs(row, first_col, values);
    for (int64_t col = first_col; col < first_col + cols;) {
      const float size = code_size(row, col);
      for (const int64_t end = std::min((col / block + 1) * block, first_col + cols); col < end; ++col)
        values[col - first_col] *= size;
    }
    if (quantization_.zero_point) add_zero_points(row, first_col, values);
    encode_run(*quantization_.element, values, codes);
  }

  void zero_codes(int64_t row, int64_t first_col, int64_t cols, std::byte* codes) const {
    const Format& element = *quantization_.element;
    const int64_t group = quantization_.zero_point ? quantization_.block_cols : cols;
    for (int64_t begin = 0; begin < cols; begin += group) {
      const int pair = quantization_.zero_point ? 0x11 * zero_point(row, (first_col + begin) / group) : 0;
      std::memset(codes + stored_bytes(element, begin), pair, stored_bytes(element, group));
    }
  }

  float size(int64_t row) const { return pattern_.sizes[sizes_.below(row, std::ssize(pattern_.sizes))]; }
  float level(Random levels, int64_t block) const {
    return static_cast<float>(1 << levels.below(block, levels_));
  }
  float base_scale(int64_t row) const {
    return (quantization_.block_rows == 1 ? size(row) : std::ranges::max(pattern_.sizes)) / top_code_;
  }

  // The code of the row's size at `col`, without the zero point.
  float code_size(int64_t row, int64_t col) const {
    if (!quantization_.scaled()) return size(row);
    if (quantization_.per_tensor()) return size(row) / tensor_scale();
    const int64_t block = quantization_.blocked() ? col / quantization_.block_cols : 0;
    return size(row) / (base_scale(row) * level(scales_[row / quantization_.block_rows], block));
  }

  float any_code(int64_t row, int64_t col) const {
    const Format& element = *quantization_.element;
    const Random random = random_[row].of("codes");
    if (!quantization_.scaled()) return round_to(element, random.sign(col) * size(row) * random.gain(col));
    const float value = decode(element, random.below(col, int64_t{1} << element.bits));
    if (quantization_.zero_point)
      return value - static_cast<float>(zero_point(row, col / quantization_.block_cols));
    return std::isfinite(value) ? value : max_value(element);
  }

  void add_zero_points(int64_t row, int64_t first_col, std::span<float> values) const {
    const int64_t group = quantization_.block_cols;
    for (int64_t begin = 0; begin < std::ssize(values); begin += group) {
      const auto zero = static_cast<float>(zero_point(row, (first_col + begin) / group));
      for (float& value : values.subspan(begin, group)) value += zero;
    }
  }

  Quantization quantization_;
  bool zero_points_;
  Pattern pattern_;
  float top_code_;
  int64_t levels_;
  int tensor_level_;
  Random random_;
  Random scales_;
  Random zeros_;
  Random sizes_;
};

Signs random_signs(Random random, int64_t cols) {
  return [=](int64_t row, int64_t first_col, std::span<float> signs) {
    for (int64_t i = 0; i < std::ssize(signs); ++i) signs[i] = random.sign(row * cols + first_col + i);
  };
}

class LatticeLayer final : public LayerRecipe {
 public:
  explicit LatticeLayer(const CaseLine& line)
      : line_(line),
        plan_(plan_lattice(line)),
        shared_scheme_(shared_scheme_of(line)),
        random_(weight_stream(line)),
        column_signs_(random_.of("columns")),
        mirror_(line.data == Data::LatticeMirror) {}

  std::unique_ptr<MatrixRecipe> matrix(int64_t expert, Part part) const override {
    const bool shared = expert == line_.experts;
    const Scheme& scheme = shared ? *shared_scheme_ : line_.scheme;
    const int64_t width = shared ? shared_width(line_) : line_.intermediate;
    const Random random = random_[expert][static_cast<int>(part)];
    Pattern pattern = part == Part::Down ? down_pattern(width) : w13_pattern(part);
    const bool one_scale = part != Part::Down && line_.activation.gated && !line_.split_scales;
    if (one_scale) pattern.largest = std::max(plan_.gate, std::ranges::max(plan_.ups)) / plan_.x_unit;
    if (mirror_) {
      pattern.signs = part == Part::Gate ? gate_signs(random.of("signs"), width)
                                         : random_signs(random.of("signs"), pattern.cols);
    }
    // Full-width codes go in the up rows of every other expert, if h can hold them, and else in W2.
    const bool wide_up = expert % 2 == 1 && !scheme.activations.scaled() && line_.activation.gated &&
                         !line_.expert_bias && !line_.activation.limit && line_.activation.beta == 0;
    pattern.full_width = line_.data == Data::LatticeCodes && part == (wide_up ? Part::Up : Part::Down);
    // With one route there is no sum over routes, so GEMM2's own must outgrow the dtype.
    if (line_.data == Data::LatticeRounding && line_.top_k() == 1) pattern.full_width = part == Part::Down;
    const Random scale_stream = (one_scale ? random_[expert] : random).of("tensor scale");
    return std::make_unique<LatticeMatrix>(scheme.weights, line_.zero_points, std::move(pattern), random,
                                           scale_stream);
  }

  Tensor x() const override {
    const Quantization& activations = line_.scheme.activations;
    int64_t group = activations.blocked() ? activations.block_cols : 32;
    if (plan_.doubling != Doubling::PerGroup) group = line_.hidden;
    const Random stream = token_stream(line_).of("x");
    std::vector<float> x(line_.tokens * line_.hidden);
    for (int64_t token = 0; token < line_.tokens; ++token) {
      const Random random = stream[token];
      const Random doublings = random.of("doublings");
      const int64_t hot = random.below(-1, line_.hidden);
      for (int64_t col = mirror_ ? hot : 0; col < (mirror_ ? hot + 1 : line_.hidden); ++col) {
        const bool doubled = plan_.doubling != Doubling::Never && doublings.one_in(col / group, 2);
        x[token * line_.hidden + col] =
            (mirror_ ? column_signs_ : random).sign(col) * plan_.x_unit * (doubled ? 2.0F : 1.0F);
      }
    }
    return encode_all(*line_.scheme.dtype, {line_.tokens, line_.hidden}, x);
  }

  float x_scale() const override { return plan_.x_scale; }
  float act_scale() const override { return plan_.act_scale; }

  // Its sigmoid is exactly 0 or 1.
  std::vector<float> shared_gate() const override {
    const Random random = random_.of("shared_gate");
    const int64_t hot = random.below(-1, line_.hidden);
    std::vector<float> gate(line_.hidden);
    for (int64_t col = 0; col < line_.hidden; ++col) {
      if (mirror_ || col == hot) gate[col] = random.sign(col) * 128 / plan_.x_unit;
    }
    return gate;
  }

 private:
  Pattern w13_pattern(Part part) const {
    Pattern pattern{.cols = line_.hidden, .sizes = part == Part::Gate ? std::vector{plan_.gate} : plan_.ups};
    for (float& size : pattern.sizes) size /= plan_.x_unit;
    pattern.largest = std::ranges::max(pattern.sizes);
    pattern.biases = part == Part::Gate ? plan_.gate_biases : plan_.up_biases;
    return pattern;
  }

  Pattern down_pattern(int64_t width) const {
    return {.cols = width,
            .sizes = {plan_.down},
            .per_row = plan_.terms * (plan_.negative_gate_closes ? 2 : 1),
            .largest = plan_.down,
            .biases = {-plan_.down_bias, 0, plan_.down_bias}};
  }

  // In the mirror, a column of x always has one sign, and opens the gates of a few evenly spaced rows.
  Signs gate_signs(Random random, int64_t width) const {
    const int64_t period =
        std::max<int64_t>(2, static_cast<int64_t>(static_cast<double>(width) / plan_.terms));
    const float closed = plan_.negative_gate_closes ? -1 : 0;
    std::vector<std::pair<float, int64_t>> columns;  // the sign, and the first row that it opens
    columns.reserve(line_.hidden);
    for (int64_t col = 0; col < line_.hidden; ++col)
      columns.emplace_back(column_signs_.sign(col), random.below(col, period));
    return [=](int64_t row, int64_t first_col, std::span<float> signs) {
      const int64_t phase = row % period;
      for (int64_t i = 0; i < std::ssize(signs); ++i) {
        const auto [sign, opened] = columns[first_col + i];
        signs[i] = sign * (opened == phase ? 1 : closed);
      }
    };
  }

  CaseLine line_;
  LatticePlan plan_;
  std::optional<Scheme> shared_scheme_;
  Random random_;
  Random column_signs_;
  bool mirror_;
};

void write_operand(const CaseLine& line, const Quantization& quantization, Pattern pattern, Random random,
                   int64_t rows, const std::string& name, const TensorMap& tensors) {
  const LatticeMatrix matrix(quantization, line.zero_points, std::move(pattern), random,
                             random.of("tensor scale"));
  write_matrices(std::array<const MatrixRecipe*, 1>{&matrix}, quantization, {0, rows, 0, line.hidden}, name,
                 tensors);
}

}  // namespace

std::shared_ptr<const LayerRecipe> lattice_layer(const CaseLine& line) {
  return std::make_shared<LatticeLayer>(line);
}

void write_lattice_operands(const CaseLine& line, const TensorMap& tensors) {
  const Random tokens = token_stream(line);
  const Pattern dense{.cols = line.hidden,
                      .sizes = {1, 2},
                      .signs = random_signs(tokens.of("signs"), line.hidden),
                      .largest = 2};
  const Pattern thinned{.cols = line.hidden, .sizes = {1, 2}, .per_row = 384, .largest = 2};
  write_operand(line, line.scheme.activations, dense, tokens, line.tokens, "a", tensors);
  write_operand(line, line.scheme.weights, thinned, weight_stream(line), line.intermediate, "b", tensors);
}

}  // namespace moecheck
