// The weights of a probe.
#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "cases/generate/probe_design.h"
#include "reference/formats/codec.h"

namespace moecheck {
namespace {

// A non-zero weight, before its scale and zero point.
struct ProbeTerm {
  int64_t column;
  float code;
};
using ProbeRow = std::vector<ProbeTerm>;

float pick(Random random, std::initializer_list<float> values) {
  return std::data(values)[random.of("pick").below(0, std::ssize(values))];
}

float power_of_two(Random random, int least, int most) {
  return std::ldexp(1.0F, least + static_cast<int>(random.of("power").below(0, most - least + 1)));
}

class ProbeMatrix final : public MatrixRecipe {
 public:
  ProbeMatrix(const CaseLine& line, int64_t expert, Part part)
      : line_(line),
        weights_(line.scheme.weights),
        expert_(expert),
        part_(part),
        cols_(part == Part::Down ? line.intermediate : line.hidden),
        random_(weight_stream(line).of("probe")[expert][static_cast<int64_t>(part)]) {}

  float tensor_scale() const override {
    if (weights_.per_tensor()) return scale(0, 0);
    if (!probes_scales()) return 1;
    return part_ == Part::Down ? random_.of("global").gain(0) / 8 : 1 + random_.of("global").uniform(0);
  }

  void scales(int64_t row, int64_t first_block, std::span<float> scales) const override {
    for (int64_t i = 0; i < std::ssize(scales); ++i)
      scales[i] = scale(row / weights_.block_rows, first_block + i);
  }

  uint8_t zero_point(int64_t row, int64_t block) const override {
    if (!line_.zero_points || !probes_codes()) return 8;
    return static_cast<uint8_t>(random_.of("zero")[row].below(block, 16));
  }

  void codes(int64_t row, int64_t first_col, int64_t cols, std::byte* codes) const override {
    std::vector<float> values(cols);
    for (const ProbeTerm& term : terms(row)) {
      if (term.column >= first_col && term.column < first_col + cols)
        values[term.column - first_col] = weights_.scaled() ? term.code : term.code * scale(row, 0);
    }
    for (int64_t i = 0; i < cols && weights_.zero_point; ++i)
      values[i] += static_cast<float>(zero_point(row, (first_col + i) / weights_.block_cols));
    encode_run(*weights_.element, values, codes, Overflow::Saturate);
  }

  float bias(int64_t row) const override {
    if (part_ == Part::Gate) return 0;
    return random_.of("bias").sign(row) * (part_ == Part::Up ? 2.0F : 32.0F);
  }

 private:
  bool probes(Data first_half, Data second_half) const {
    return part_ == Part::Down ? line_.data == second_half : part_ == Part::Up && line_.data == first_half;
  }
  bool probes_codes() const { return probes(Data::ProbeW13Codes, Data::ProbeW2Codes); }
  bool probes_sums() const { return probes(Data::ProbeGemm1, Data::ProbeGemm2); }
  bool probes_scales() const {
    return line_.data == (part_ == Part::Down ? Data::ProbeW2Scales : Data::ProbeW13Scales);
  }
  // Even experts probe a GEMM's accumulator, and odd ones the rounding of its result.
  bool cancels() const { return expert_ % 2 == 0; }
  bool has_integers() const { return weights_.element->kind != FormatKind::Float; }
  bool has_four_bits() const { return weights_.element->packed(); }
  int64_t blocks() const { return weights_.blocked() ? ceil_div(cols_, weights_.block_cols) : 1; }
  int64_t runs() const { return cols_ / kProbeRun; }

  float scale(int64_t block_row, int64_t block) const {
    const Random random = random_.of("scale")[block_row][block];
    if (probes_scales()) return awkward_scale(random);
    if (probes_sums()) return scale_in_sum(block_row, block);
    // It spreads the gates over the curve, more finely in some experts than in others.
    if (line_.data == Data::ProbeActivation && part_ == Part::Gate)
      return std::ldexp(1.0F, -static_cast<int>(expert_ % 4));
    return 1;
  }

  float awkward_scale(Random random) const {
    // A gate must stay where the activation is the identity. Odd experts keep theirs exact.
    if (part_ == Part::Gate) return expert_ % 2 == 1 && !weights_.per_tensor() ? 1 : 2 * random.gain(0);
    const float sign = weights_.zero_point ? random.sign(1) : 1;
    if (part_ == Part::Up) return sign * random.gain(0) * power_of_two(random, -3, 0);
    return sign * random.gain(0) *
           (weights_.global_scale ? power_of_two(random, -5, 4) : power_of_two(random, -11, 1));
  }

  // Formats with few bits of range need their scales to set the terms of a sum far apart.
  float scale_in_sum(int64_t block_row, int64_t block) const {
    if (cancels()) {
      const bool anchors_are_small = has_four_bits() && line_.scheme.activations.scaled() &&
                                     (part_ == Part::Down || line_.scheme.activations.element == &kE2m1);
      if (!anchors_are_small || (block > 0 && block + 1 < blocks())) return 1;
      return part_ == Part::Down ? 16 : 64;
    }
    if (weights_.element == &kInt8) return 0x1p-11F;
    return has_four_bits() && block > 0 && 2 * block >= blocks()
               ? power_of_two(random_.of("depth")[block_row], -7, -3)
               : 1;
  }

  int64_t column(Random random, ProbeColumn kind) const {
    return kProbeRun * random.of("run").below(0, runs()) + static_cast<int64_t>(kind);
  }

  static int64_t data_column(Random random, int64_t first_run, int64_t runs) {
    constexpr auto kFirst = static_cast<int64_t>(ProbeColumn::FirstData);
    return kProbeRun * (first_run + random.of("run").below(0, runs)) + kFirst +
           random.of("place").below(0, kProbeRun - kFirst);
  }
  int64_t data_column(Random random) const { return data_column(random, 0, runs()); }

  // Any finite code. Those of a 16-bit format stay within a few binades of 1.
  ProbeTerm any_code(Random random, int64_t row, int64_t column) const {
    const Format& format = *weights_.element;
    if (!weights_.scaled()) return {column, random.sign(0) * random.gain(1) * power_of_two(random, -4, 2)};
    const float value = decode(format, static_cast<uint32_t>(random.below(2, int64_t{1} << format.bits)));
    if (weights_.zero_point)
      return {column, value - static_cast<float>(zero_point(row, column / weights_.block_cols))};
    return {column, std::isfinite(value) ? value : 1};
  }

  // A small term between two large ones that cancel, or a sum with more bits than the layer's dtype.
  ProbeRow sum_terms(Random random) const {
    const float sign = random.sign(0);
    if (cancels()) {
      const bool first = part_ == Part::Up;
      float large = has_four_bits() || first ? 4 : weights_.scaled() ? 64 : 16;
      if (weights_.element == &kInt8) large = 127;
      float small = has_integers() ? 1 : 0.5F;
      if (!first && weights_.scaled() && !has_integers() && !has_four_bits()) small = 0.125F;
      return {{0, sign * large},
              {data_column(random), small * pick(random, {1, 3})},
              {kProbeRun * (runs() - 1), -sign * large}};
    }
    const int64_t half = runs() / 2;
    const int64_t later = data_column(random.of("later"), half, runs() - half);
    if (weights_.element == &kInt8) {
      const auto code = [&](int64_t index) { return static_cast<float>(32 + random.below(index, 96)); };
      return {{kProbeRun * random.below(1, half), sign * code(2)}, {later, code(3)}};
    }
    const float tiny = has_four_bits()
                           ? pick(random.of("tiny"), {1, 2, 3, 4, 6})
                           : static_cast<float>(8 + random.below(1, 8)) * power_of_two(random, -9, -5);
    return {{data_column(random, 0, half), sign * pick(random, {2, 3, 4})}, {later, tiny}};
  }

  // Whether this channel of h is an anchor.
  bool anchors(int64_t row) const {
    const Data data = line_.data;
    return row % kProbeRun == 0 && data != Data::ProbeX && data != Data::ProbeGemm1 &&
           data != Data::ProbeActivation && data != Data::ProbeH;
  }

  ProbeRow gate_terms(Random random, int64_t row) const {
    const ProbeTerm on_anchor{column(random, ProbeColumn::Anchor), 4};
    if (line_.data == Data::ProbeX || (anchors(row) && weights_.element == &kInt8)) return {on_anchor};
    if (line_.data == Data::ProbeActivation)
      return {{column(random, ProbeColumn::CoarseGate), 4},
              {column(random.of("fine"), ProbeColumn::FineGate), 1}};
    const bool varies = line_.data == Data::ProbeH || line_.data == Data::ProbeGemm1;
    return {{column(random, ProbeColumn::Carrier), 4},
            {column(random, ProbeColumn::SecondCarrier), varies ? pick(random, {2, 3, 4, 6}) : 4}};
  }

  // It makes h the anchor of x, times a power of two.
  ProbeTerm anchor_up_term(Random random) const {
    const Quantization& activations = line_.scheme.activations;
    if (!activations.scaled() && line_.data == Data::ProbeGemm2 && cancels())
      return {column(random, ProbeColumn::Anchor), 1};
    const float top = probe_anchor(line_.scheme);
    const float code = activations.element == &kInt8   ? 2
                       : activations.element == &kE2m1 ? top / 2
                                                       : top / 128;
    return {column(random, ProbeColumn::Carrier), code};
  }

  ProbeRow up_terms(Random random, int64_t row) const {
    if (anchors(row)) return {anchor_up_term(random)};
    const int64_t source = data_column(random);
    const float sign = random.sign(0);
    switch (line_.data) {
      case Data::ProbeW13Codes:
        return {any_code(random, row, source)};
      case Data::ProbeW13Scales:
        return {{source, sign * pick(random, {1, 2, 3})}};
      case Data::ProbeGemm1:
        return sum_terms(random);
      case Data::ProbeActivation:
        return {{data_column(random, 0, runs() / 2), sign * pick(random, {2, 3, 4})},
                {data_column(random.of("later"), runs() / 2, runs() / 2), 1}};
      case Data::ProbeH: {  // neighbouring groups differ in size
        const Quantization& activations = line_.scheme.activations;
        const int64_t size = (expert_ + (activations.blocked() ? row / activations.block_cols : 0)) % 3;
        return {{source, sign * (size == 0 ? 1 : static_cast<float>(size) * pick(random, {2, 3}))}};
      }
      default:
        return {{source, sign * pick(random, {1, 2})}};
    }
  }

  ProbeRow down_terms(Random random, int64_t row) const {
    if (probes_sums()) return sum_terms(random);
    const int64_t source = random.of("channel").below(0, cols_);
    if (probes_codes()) return {any_code(random, row, source)};
    return {
        {source, random.sign(0) * (probes_scales() ? pick(random, {1, 2, 3, 4}) : pick(random, {1, 2, 4}))}};
  }

  ProbeRow terms(int64_t row) const {
    const Random random = random_.of("row")[row];
    if (part_ == Part::Gate) return gate_terms(random, row);
    return part_ == Part::Up ? up_terms(random, row) : down_terms(random, row);
  }

  const CaseLine& line_;
  Quantization weights_;
  int64_t expert_;
  Part part_;
  int64_t cols_;
  Random random_;
};

}  // namespace

std::unique_ptr<MatrixRecipe> probe_matrix(const CaseLine& line, int64_t expert, Part part) {
  return std::make_unique<ProbeMatrix>(line, expert, part);
}

}  // namespace moecheck
