// The systematic faults: each small change at each step that can have it.
#include <cmath>
#include <deque>

#include "backends/faulty/faults/tables.h"
#include "reference/core/names.h"

namespace moecheck::faulty {
namespace {

using enum Change;

constexpr EnumNames<Site, 16> kSiteNames{
    "site",
    {"x", "x-codes", "x-scales", "w13-codes", "w13-scales", "gemm1", "gate", "h", "h-codes", "h-scales",
     "w2-codes", "w2-scales", "gemm2", "router-weight", "term", "out"}};
constexpr EnumNames<Change, 12> kChangeNames{
    "change",
    {"gain", "truncate", "coarse", "offset", "last-zero", "low-bit", "flush", "clip", "round-down",
     "round-up", "next-row", "last-block"}};
constexpr float kMutationGain = 1.01F;

struct SiteChanges {
  Site site;
  Culprit culprit;
  std::vector<Change> changes;
};

// Left out are only those that change nothing: x is already in the dtype, and so is a term.
std::vector<SiteChanges> changes_by_site() {
  const std::vector values{Gain, Truncate, Coarse, Offset, LastZero};
  const std::vector stored{Gain, Coarse, Offset, LastZero};
  const std::vector codes{LowBit, Flush, Clip};
  const std::vector quantized{LowBit, Flush, Clip, RoundDown, RoundUp};
  const std::vector scales{Gain, Truncate, NextRow, LastBlock};
  return {{Site::X, Culprit::X, stored},
          {Site::XCodes, Culprit::X, quantized},
          {Site::XScales, Culprit::X, scales},
          {Site::W13Codes, Culprit::W13Codes, codes},
          {Site::W13Scales, Culprit::W13Scales, scales},
          {Site::Gemm1, Culprit::Gemm1, values},
          {Site::Gate, Culprit::Activation, {Gain, Offset}},
          {Site::H, Culprit::H, values},
          {Site::HCodes, Culprit::H, quantized},
          {Site::HScales, Culprit::H, scales},
          {Site::W2Codes, Culprit::W2Codes, codes},
          {Site::W2Scales, Culprit::W2Scales, scales},
          {Site::Gemm2, Culprit::Gemm2, values},
          {Site::RouterWeight, Culprit::RouterWeight, {Gain, Truncate, Coarse, Offset}},
          {Site::Term, Culprit::RouterWeight, {Gain, Coarse}},
          {Site::Out, Culprit::Sum, values}};
}

bool is_site(const Call& call, Half half, Site first, Site second) {
  return call.mutation.site == (half == Half::First ? first : second);
}

bool can_change_codes(Change change, const Quantization& side, bool of_weights) {
  if (!side.scaled()) return of_weights && change == LowBit;
  return change != Flush || side.element->kind == FormatKind::Float;
}

bool can_change_scales(Change change, const Quantization& side, bool of_weights) {
  if (!side.scaled()) return false;
  if (change == LastBlock) return side.blocked();
  if (change == NextRow) return !side.per_tensor();
  const bool has_fp32_scale = side.scale == &kF32 || side.global_scale;
  return has_fp32_scale || (change == Gain && of_weights && side.zero_point);
}

bool can_mutate(const Call& call) {
  const auto [site, change] = call.mutation;
  if (!call.is_layer()) return false;
  if (site == Site::XCodes || site == Site::HCodes)
    return can_change_codes(change, call.scheme.activations, false);
  if (site == Site::W13Codes || site == Site::W2Codes)
    return can_change_codes(change, call.scheme.weights, true);
  if (site == Site::XScales || site == Site::HScales)
    return can_change_scales(change, call.scheme.activations, false);
  return (site != Site::W13Scales && site != Site::W2Scales) ||
         can_change_scales(change, call.scheme.weights, true);
}

void mutate_row(const Call& call, std::span<float> row) {
  const Format& dtype = *call.scheme.dtype;
  const Change change = call.mutation.change;
  if (change == Truncate) return truncate_all(dtype, row);
  if (change == LastZero && !row.empty()) row.back() = 0;
  double squares = 0;
  for (const double value : row) squares += std::isfinite(value) ? value * value : 0;
  const auto offset =
      static_cast<float>((kMutationGain - 1) * std::sqrt(squares / static_cast<double>(row.size())));
  for (float& value : row) {
    if (change == Gain) value *= kMutationGain;
    if (change == Offset) value += offset;
    if (change == Coarse && std::isfinite(value)) {
      const double step = 4 * ulp(dtype, value);
      value = static_cast<float>(std::rint(value / step) * step);
    }
  }
}

void mutate_rows(const Call& call, std::span<float> rows, int64_t width) {
  for (size_t first = 0; first < rows.size(); first += width) mutate_row(call, rows.subspan(first, width));
}

void mutate_codes(Change change, Matrix& matrix) {
  const Format& format = *matrix.format;
  const float largest = max_value(format);
  const float below_largest = decode(format, encode(format, largest) - 1);
  const float smallest_normal =
      format.kind == FormatKind::Float ? std::ldexp(1.0F, format.min_exponent()) : 0;
  change_codes(matrix, [&](std::span<float> codes) {
    for (float& code : codes) {
      if (change == LowBit) code = decode(format, encode(format, code) & ~1U);
      if (change == Flush && std::fabs(code) < smallest_normal) code = 0;
      if (change == Clip) code = std::clamp(code, -below_largest, below_largest);
    }
  });
}

void mutate_scales(const Call& call, Matrix& matrix) {
  const Change change = call.mutation.change;
  const bool moves = change == NextRow || change == LastBlock;
  const bool in_blocks = matrix.block_scale && (moves || matrix.row_scale.empty());
  const int64_t width = in_blocks ? matrix.block_scale.dim(1) : 1;
  const auto mutate = [&](std::span<float> scales) {
    if (!moves) mutate_row(call, scales);
    if (change == NextRow) std::ranges::rotate(scales, scales.begin() + width);
    for (int64_t last = width - 1; change == LastBlock && width > 1 && last < std::ssize(scales);
         last += width)
      scales[last] = scales[last - 1];
  };
  if (in_blocks) return change_block_scales(matrix, mutate);
  if (!matrix.row_scale.empty()) mutate(matrix.row_scale);
}

void configure_mutant(Call& call) {
  const auto [site, change] = call.mutation;
  if (site == Site::Out) call.profile.round.erase(RoundingPoint::Out);
  if (change == RoundDown || change == RoundUp)
    (site == Site::XCodes ? call.profile.x_quant : call.profile.act_quant) +=
        change == RoundDown ? "/round=truncate" : "/round=up";
}

void mutate_router_weights(const Call& call, std::span<const int64_t> /*tokens*/,
                           std::vector<ExpertRoutes>& plan) {
  if (call.mutation.site != Site::RouterWeight) return;
  for (ExpertRoutes& routes : plan) mutate_row(call, routes.weights);
}

void mutate_weight(const Call& call, Half half, Matrix& weight) {
  if (is_site(call, half, Site::W13Codes, Site::W2Codes)) mutate_codes(call.mutation.change, weight);
  if (is_site(call, half, Site::W13Scales, Site::W2Scales)) mutate_scales(call, weight);
}

Matrix mutate_operand(const Call& call, const Operand& operand) {
  Tensor values = operand.values;
  if (operand.half == Half::First && call.mutation.site == Site::X) {
    std::vector<float> x = to_floats(values);
    mutate_rows(call, x, values.dim(1));
    values = encode_all(*call.scheme.dtype, values.shape(), x);
  }
  Matrix quantized = operand.quantizer(values);
  if (is_site(call, operand.half, Site::XCodes, Site::HCodes)) mutate_codes(call.mutation.change, quantized);
  if (is_site(call, operand.half, Site::XScales, Site::HScales)) mutate_scales(call, quantized);
  return quantized;
}

std::vector<float> mutate_product(const Call& call, const Product& product) {
  std::vector<float> result = plain_product(call, product);
  if (is_site(call, product.half, Site::Gemm1, Site::Gemm2)) mutate_rows(call, result, product.b.rows);
  return result;
}

// The second route's alone, which the workspace holds.
void mutate_term(const Call& call, const TokenSum& sum) {
  if (call.mutation.site != Site::Term || sum.routed().size() < 2 || sum.slots[1].values.empty()) return;
  mutate_row(call, sum.memory.subspan(call.layer.hidden, call.layer.hidden));
}

void mutate_out(const Call& call, TensorMap& outputs) {
  if (call.mutation.site == Site::Out)
    store_out(call, outputs,
              [&](std::span<float> out) { mutate_rows(call, out, outputs.at("out").dim(-1)); });
}

Fault mutant(std::string_view name, Mutation mutation, Culprit culprit) {
  return {.name = name,
          .description = "a small change to one step",
          .applies = can_mutate,
          .configure = configure_mutant,
          .dispatch = mutate_router_weights,
          .read_weight = mutate_weight,
          .quantize = mutate_operand,
          .multiply = mutate_product,
          .before_activation =
              [](const Call& c, std::span<float> z) {
                if (c.mutation.site == Site::Gate) mutate_row(c, z.first(z.size() / 2));
              },
          .after_activation =
              [](const Call& c, std::span<float> h) {
                if (c.mutation.site == Site::H) mutate_row(c, h);
              },
          .sum = mutate_term,
          .finish = mutate_out,
          .culprit = culprit,
          .mutation = mutation,
          .stage = "mutation",
          .shipped = false,
          .in_each_scheme = true};
}

}  // namespace

const std::vector<Fault>& mutations() {
  static std::deque<std::string> names;
  static const std::vector<Fault> table = [] {
    std::vector<Fault> faults;
    for (const auto& [site, culprit, changes] : changes_by_site()) {
      for (const Change change : changes)
        faults.push_back(mutant(names.emplace_back(kSiteNames.name(site) + ":" + kChangeNames.name(change)),
                                {site, change}, culprit));
    }
    return faults;
  }();
  return table;
}

}  // namespace moecheck::faulty
