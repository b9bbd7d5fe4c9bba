// x of a probe.
#include <cmath>

#include "cases/generate/probe_design.h"
#include "reference/formats/convert.h"

namespace moecheck {
namespace {

float small_integer(Random random, int64_t index, int64_t least, int64_t most) {
  return static_cast<float>(least + random.below(index, most - least + 1));
}

// The nearest value that x's quantizer leaves alone under the scale 1. Without a quantizer it has so few bits
// that GEMM1's results are exact, and so many that h is not.
float on_grid(const Scheme& scheme, float value) {
  if (scheme.activations.scaled()) return round_to(*scheme.activations.element, value);
  const int shift = (scheme.dtype == &kBf16 ? 3 : 4) - std::ilogb(value);
  return std::ldexp(std::rint(std::ldexp(value, shift)), -shift);
}

// Values with every bit in use, whose size changes from token to token and from one scale's group to the
// next. In even tokens the scales are still powers of two, so that only the rounding of codes is left. In odd
// ones they are not, and the largest value may lie anywhere in its group.
float awkward_value(const Scheme& scheme, Random random, int64_t token, int64_t column) {
  const int64_t group = scheme.activations.blocked() ? column / scheme.activations.block_cols : 0;
  const Random sizes = random.of("size")[group];
  const bool free_scale = token % 2 == 1;
  const float top = probe_anchor(scheme);
  const float anchor = free_scale
                           ? 16 * sizes.gain(0)
                           : std::ldexp(top, 3 - std::ilogb(top) + static_cast<int>(sizes.below(1, 2)));
  if (column % kProbeRun == 0) return anchor;
  const float value =
      random.sign(column) * anchor * random.of("value").uniform(column) * (free_scale ? 1.25F : 1);
  // Some are small enough for subnormal codes.
  const Random depth = random.of("depth");
  return depth.one_in(2 * column, 8) ? std::ldexp(value, -static_cast<int>(depth.below(2 * column + 1, 15)))
                                     : value;
}

float data_size(const CaseLine& line, Random random, int64_t column) {
  const Scheme& scheme = line.scheme;
  switch (line.data) {
    case Data::ProbeW13Codes:  // it brings the weights' whole range onto that of h
      if (scheme.weights.element == &kE2m1) return 2;
      return scheme.weights.element->bits == 8 && scheme.weights.element != &kInt8 ? 0x1p-5F : 1;
    case Data::ProbeW13Scales:
    case Data::ProbeW2Codes:
    case Data::ProbeW2Scales:
      return small_integer(random, column, 1, 2);
    case Data::ProbeGemm1:
    case Data::ProbeGemm2:
      if (scheme.activations.scaled()) break;
      return small_integer(random, column, 16, 47) / 16;
    case Data::ProbeH: {
      const float largest = std::ldexp(scheme.activations.element == &kInt8 ? 7.75F : 1,
                                       static_cast<int>(random.of("token").below(0, 3)));
      return on_grid(scheme, largest * (0.4F + 0.6F * random.uniform(column)));
    }
    default:
      break;
  }
  return small_integer(random, column, 1, 3);
}

float probe_value(const CaseLine& line, Random random, int64_t token, int64_t column) {
  const Scheme& scheme = line.scheme;
  if (line.data == Data::ProbeX) return awkward_value(scheme, random, token, column);
  switch (static_cast<ProbeColumn>(column % kProbeRun)) {
    case ProbeColumn::Anchor:
      return line.data == Data::ProbeGemm1 && !scheme.activations.scaled() ? 4096 : probe_anchor(scheme);
    case ProbeColumn::Carrier:
      if (line.data != Data::ProbeH || scheme.activations.element == &kE2m1) return kProbeCarrier;
      return on_grid(scheme, kProbeCarrier + 3.4F * random.uniform(column));
    case ProbeColumn::SecondCarrier:
      return kProbeCarrier;
      // Together they step through the activation's curve, a token at a time.
    case ProbeColumn::CoarseGate:
      return static_cast<float>(token % 9 - 4);
    case ProbeColumn::FineGate:
      return static_cast<float>(token / 9 % 4);
    default:
      return random.of("sign").sign(column) * data_size(line, random, column);
  }
}

}  // namespace

Tensor probe_tokens(const CaseLine& line) {
  const Random stream = token_stream(line).of("x");
  std::vector<float> values(line.tokens * line.hidden);
  for (int64_t token = 0; token < line.tokens; ++token) {
    for (int64_t column = 0; column < line.hidden; ++column)
      values[token * line.hidden + column] = probe_value(line, stream[token], token, column);
  }
  return encode_all(*line.scheme.dtype, {line.tokens, line.hidden}, values);
}

}  // namespace moecheck
