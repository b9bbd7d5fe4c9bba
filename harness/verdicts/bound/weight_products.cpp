#include "harness/verdicts/bound/weight_products.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "reference/gemm/instruction_set.h"

namespace moecheck {
namespace {

FloatRows packed_signs(const FloatRows& a) {
  FloatRows packed(ceil_div(a.rows(), kSignsInFloat), a.cols());
  float digit = 1;
  for (int64_t row = 0; row < a.rows(); ++row) {
    digit = row % kSignsInFloat == 0 ? 1 : digit * kSignBase;
    const std::span<const float> values = a[row];
    float* sums = packed.data(row / kSignsInFloat);
    for (size_t k = 0; k < values.size(); ++k)
      sums[k] += values[k] == 0 ? 0 : std::copysign(digit, values[k]);
  }
  return packed;
}

std::vector<NonzeroColumns> find_nonzero(const FloatRows& a) {
  std::vector<NonzeroColumns> found(ceil_div(a.cols(), kChunkLength) * a.rows());
  for (int64_t row = 0; row < a.rows(); ++row) {
    for (int64_t begin = 0; begin < a.cols(); begin += kChunkLength) {
      const std::span<const float> values =
          a[row].subspan(begin, std::min<int64_t>(kChunkLength, a.cols() - begin));
      int any = 0;  // no early exit, so that the loop vectorizes
      for (const float value : values) any |= value != 0 ? 1 : 0;
      if (any == 0) continue;
      NonzeroColumns columns{0, static_cast<uint8_t>(values.size())};
      while (values[columns.first] == 0) ++columns.first;
      while (values[columns.end - 1] == 0) --columns.end;
      found[begin / kChunkLength * a.rows() + row] = columns;
    }
  }
  return found;
}

// Where the pattern of signs that is its low byte comes in the Gray code.
uint8_t place_in_gray_code(uint32_t key) {
  key %= kSignPatterns;
  for (int shift = 1; shift < kDrawsInPass; shift *= 2) key ^= key >> shift;
  return static_cast<uint8_t>(key);
}

void sort_errors(std::span<const float> sizes, std::span<const uint32_t> keys, DrawPass& pass) {
  std::array<uint8_t, kColumnsInPass> places;
  for (size_t k = 0; k < sizes.size(); ++k)
    places[k] = place_in_gray_code((std::signbit(sizes[k]) ? ~keys[k] : keys[k]) >> pass.first_draw);
  std::array<int, kSignPatterns> counts{};
  for (size_t k = 0; k < sizes.size(); ++k) ++counts[places[k]];
  std::array<size_t, kSignPatterns> next_slot;
  pass.steps.reserve(kSignPatterns + sizes.size() / DrawStep::kErrors);
  for (unsigned place = 0; place < kSignPatterns; ++place) {
    next_slot[place] = pass.steps.size() * DrawStep::kErrors;
    pass.steps.resize(pass.steps.size() + std::max<int64_t>(ceil_div(counts[place], DrawStep::kErrors), 1));
    if (place + 1 == kSignPatterns) break;
    DrawStep& last = pass.steps.back();
    last.draw = static_cast<uint8_t>(std::countr_zero(place + 1));
    last.sign = sign_at(place, last.draw);
  }
  for (size_t k = 0; k < sizes.size(); ++k) {
    const size_t slot = next_slot[places[k]]++;
    DrawStep& step = pass.steps[slot / DrawStep::kErrors];
    step.sizes[slot % DrawStep::kErrors] = std::fabs(sizes[k]);
    step.columns[slot % DrawStep::kErrors] = static_cast<uint16_t>(k);
  }
}

}  // namespace

const FloatRows& WeightProducts::request(FloatRows a, View view) {
  ViewProduct& product =
      products_.emplace_back(ViewProduct{.view = view, .result = {a.rows(), weights_.rows}});
  if (a.all_zero()) return product.result;
  if (view == View::Square) {
    for (int64_t row = 0; row < a.rows(); ++row) product.units.push_back(row_unit(a, row));
    a = view_of(std::move(a), view, dtype_);
  }
  product.a = view == View::Sign ? packed_signs(a) : std::move(a);
  product.nonzero = find_nonzero(product.a);
  return product.result;
}

DrawnErrors WeightProducts::request_draws(const FloatRows& sizes, std::span<const uint32_t> keys,
                                          int draw_count) {
  DrawProduct& product =
      draws_.emplace_back(DrawProduct{.draw_count = draw_count,
                                      .sums = {sizes.rows(), weights_.rows},
                                      .draws = {sizes.rows() * draw_count, weights_.rows}});
  for (int64_t begin = 0; begin < sizes.cols(); begin += kColumnsInPass) {
    const int64_t count = std::min(kColumnsInPass, sizes.cols() - begin);
    std::vector<DrawPass>& passes = product.passes.emplace_back();
    for (int64_t row = 0; row < sizes.rows(); ++row) {
      for (int first = 0; first < std::max(draw_count, 1); first += kDrawsInPass) {
        sort_errors(sizes[row].subspan(begin, count), keys.subspan(row * sizes.cols() + begin, count),
                    passes.emplace_back(DrawPass{row, first}));
      }
    }
  }
  return {product.sums, product.draws};
}

void WeightProducts::run() {
  if (products_.empty() && draws_.empty()) return;
  const Matrix weights = has_vector_decoder(weights_) ? weights_ : dense_matrix(dequantize(weights_));
  const ProductJob job{weights, dtype_, products_, draws_};
  [[maybe_unused]] const InstructionSet instructions = instruction_set();
#ifdef __x86_64__
  if (instructions == InstructionSet::Avx512) return avx512::run_products(job);
  if (instructions == InstructionSet::Avx2) return avx2::run_products(job);
#endif
  portable::run_products(job);
}

}  // namespace moecheck
