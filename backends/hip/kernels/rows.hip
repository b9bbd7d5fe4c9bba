#include "kernels/lane_maps.h"
#include "kernels/octet.h"
#include "kernels/rows.h"

namespace hip_backend {

// A job is so many columns of one row.
inline constexpr int kJobColumns = Quantize::kThreads * kOctet;
static_assert(FindMaxima::kThreads == Quantize::kThreads && kJobColumns % kStep == 0);

struct OctetPlace {
  int route;
  int column;
};

DEVICE OctetPlace place_of(const RowSource& source, int64_t job) {
  const int parts = ceil_div(source.rows.columns, kJobColumns);
  return {static_cast<int>(job / parts),
          static_cast<int>(job % parts) * kJobColumns + thread_index() * kOctet};
}

DEVICE bool has_row(const RowSource& source, int route) {
  return source.weighs ? source.routes.experts[route] != Routes::kNoExpert : source.routes.is_local(route);
}

DEVICE Octet load_source(const RowSource& source, OctetPlace place) {
  if (!source.weighs) return load_octet(source.rows, place.route, place.column);
  Octet octet = load_octet(source.rows, place.route / source.routes.slots, place.column);
  if (source.routes.is_shared(place.route)) return octet;
  const float weight = source.routes.weights[place.route];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (place.column + i < source.rows.columns)
      octet.value[i] = round_to(source.rows.type, octet.value[i] * weight);
  }
  return octet;
}

// Of kThreads neighbouring threads. NaN does not count.
template <int kThreads>
DEVICE float largest_magnitude(const Octet& octet) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : octet.value) largest = larger(largest, is_nan(value) ? 0 : magnitude_bits(value));
  return as<float>(reduce<kThreads>(largest, KeepLarger{}));
}

DEVICE void run_job(const FindMaxima& kernel, int64_t job) {
  const OctetPlace place = place_of(kernel.source, job);
  if (!has_row(kernel.source, place.route)) return;
  const float largest = largest_magnitude<FindMaxima::kThreads>(load_source(kernel.source, place));
  if (thread_index() == 0)
    atomicMax(kernel.maxima + (kernel.per_tensor ? 0 : place.route), as<uint32_t>(largest));
}

struct Scale {
  float value;
  uint32_t micro_code = kE8m0One;
};

// An octet's codes, a byte each, under their scale.
struct CodedOctet {
  Words<2> codes;
  Scale scale;
};

DEVICE float largest_code(Quantizer quantizer, Element element) {
  // vLLM's quantizer leaves out the top of e4m3fnuz.
  if (element == Element::E4m3Fnuz) return quantizer == Quantizer::Fp8Tensor ? 224 : 240;
  return element == Element::E4m3 ? 448 : element == Element::E2m1 ? 6 : 127;
}

DEVICE Scale choose_scale(const Quantize& kernel, int route, const Octet& octet) {
  const float top = largest_code(kernel.quantizer, kernel.element);
  switch (kernel.quantizer) {
    case Quantizer::Fp8Tensor:
      return {larger(*kernel.given / top, 1 / (512 * top))};
    case Quantizer::Fp8Row:
      return {kernel.given[route] / top != 0 ? kernel.given[route] / top : 1};
    case Quantizer::Int8Row:
      return {larger(kernel.given[route], 1e-10F) / top};
    case Quantizer::Fp8Group:
      return {larger(largest_magnitude<kStep / kOctet>(octet), 1e-10F) * (1 / top)};
    case Quantizer::Micro: {
      const uint32_t code =
          (as<uint32_t>(largest_magnitude<kMicroBlock / kOctet>(octet) / top) + 0x7FFFFF) >> 23;
      return {decode_e8m0(code), code};
    }
    default:
      return {*kernel.given};
  }
}

DEVICE uint32_t encode_scaled(const Quantize& kernel, float x, float scale) {
  const bool per_tensor = is_per_tensor(kernel.quantizer);
  float y = per_tensor || kernel.quantizer == Quantizer::Fp8Group ? x * (1 / scale) : x / scale;
  if (per_tensor) {
    const float top = largest_code(kernel.quantizer, kernel.element);
    y = is_nan(y) ? top : clamped(y, -top, top);
  }
  if (kernel.element == Element::E4m3) return encode<Element::E4m3>(y);
  if (kernel.element == Element::E4m3Fnuz) return encode<Element::E4m3Fnuz>(y);
  return kernel.element == Element::E2m1 ? encode<Element::E2m1>(y) : encode<Element::Int8>(y);
}

DEVICE float decode_code(Element element, uint32_t code) {
  if (element == Element::E2m1) return decode<Element::E2m1>(code);
  return element == Element::E4m3 ? decode<Element::E4m3>(code) : decode<Element::E4m3Fnuz>(code);
}

DEVICE Words<1> pack_nibbles(const Words<2>& codes) {
  Words<1> packed{};
#pragma unroll
  for (int i = 0; i < kOctet; ++i) packed.set_field<4>(i, codes.field<8>(i));
  return packed;
}

// For an instruction that does not take `element`, codes are widened, with their e8m0 scale multiplied in.
DEVICE void store_tokens(const TokenMatrix& tokens, Quantizer quantizer, Element element, OctetPlace place,
                         const CodedOctet& coded) {
  uint8_t* first = tokens.data + place.route * tokens.pitch + place.column * bits_of(tokens.element) / 8;
  if (tokens.element != element) {
    Octet values;
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      values.value[i] = decode_code(element, coded.codes.field<8>(i)) * decode_e8m0(coded.scale.micro_code);
    *reinterpret_cast<Words<4>*>(first) = narrow_octet(tokens.element, values);
  } else if (element == Element::E2m1) {
    *reinterpret_cast<Words<1>*>(first) = pack_nibbles(coded.codes);
  } else {
    *reinterpret_cast<Words<2>*>(first) = coded.codes;
  }

  if (tokens.row_scales != nullptr && place.column == 0) tokens.row_scales[place.route] = coded.scale.value;
  if (tokens.step_scales == nullptr || place.column % group_size(quantizer) != 0) return;
  uint32_t* scales = tokens.step_scales + int64_t{place.route} * tokens.steps;
  if (quantizer == Quantizer::Micro) {
    reinterpret_cast<uint8_t*>(scales)[place.column / kMicroBlock] = coded.scale.micro_code;
  } else {
    scales[place.column / kStep] = as<uint32_t>(coded.scale.value);
  }
}

DEVICE void show_codes(const Quantize& kernel, OctetPlace place, const CodedOctet& coded) {
  const PlainCodes& shown = kernel.shown;
  const int64_t row = kernel.source.routes.stage_row(place.route);
  const int bits = bits_of(kernel.element);
  const Words<2> bytes = bits == 4 ? Words<2>{{pack_nibbles(coded.codes).word[0], 0}} : coded.codes;
  const int first = place.column * bits / 8;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (shown.codes != nullptr && i < bits && first + i < shown.pitch)
      shown.codes[row * shown.pitch + first + i] = bytes.field<8>(i);
  }

  const int group = group_size(kernel.quantizer);
  const bool starts_group = group != 0 ? place.column % group == 0 : place.column == 0;
  if (shown.scales == nullptr || !starts_group || (is_per_tensor(kernel.quantizer) && row != 0)) return;
  const int64_t index = row * shown.scales_pitch + (group != 0 ? place.column / group : 0);
  if (kernel.quantizer == Quantizer::Micro) {
    static_cast<uint8_t*>(shown.scales)[index] = coded.scale.micro_code;
  } else {
    static_cast<float*>(shown.scales)[index] = coded.scale.value;
  }
}

DEVICE void run_job(const Quantize& kernel, int64_t job) {
  const OctetPlace place = place_of(kernel.source, job);
  const TokenMatrix& tokens = kernel.tokens;
  const bool live = has_row(kernel.source, place.route);
  const bool shown = (kernel.shown.codes != nullptr || kernel.shown.scales != nullptr) &&
                     !kernel.source.routes.is_shared(place.route);
  if (!live && !shown) return;
  const Octet octet = live ? load_source(kernel.source, place) : Octet{};
  const bool stored = tokens.data != nullptr && place.column < tokens.steps * kStep;
  if (kernel.quantizer == Quantizer::None) {
    if (!stored) return;
    auto* row = reinterpret_cast<Words<4>*>(tokens.data + place.route * tokens.pitch);
    row[place.column / kOctet] = narrow_octet(tokens.element, octet);
    return;
  }

  CodedOctet coded{{}, choose_scale(kernel, place.route, octet)};
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (place.column + i < kernel.source.rows.columns)
      coded.codes.set_field<8>(i, encode_scaled(kernel, octet.value[i], coded.scale.value));
  }
  if (stored) store_tokens(tokens, kernel.quantizer, kernel.element, place, coded);
  if (shown && place.column < kernel.source.rows.columns) show_codes(kernel, place, coded);
}

DEVICE void run_item(const ImportCodes& kernel, int64_t item) {
  const int octets = kernel.tokens.steps * (kStep / kOctet);
  const OctetPlace place{static_cast<int>(item / octets), static_cast<int>(item % octets) * kOctet};
  const uint8_t* row = kernel.source.codes + place.route * kernel.source.pitch;
  CodedOctet coded{{}, {1}};
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const int column = place.column + i;
    if (column >= kernel.columns) continue;
    coded.codes.set_field<8>(
        i, kernel.element == Element::E2m1 ? row[column / 2] >> (i % 2 * 4) & 0xF : row[column]);
  }
  if (place.column < kernel.columns) {
    const int group = group_size(kernel.quantizer);
    const int64_t index = place.route * kernel.source.scales_pitch + (group != 0 ? place.column / group : 0);
    if (kernel.quantizer == Quantizer::Micro) {
      coded.scale.micro_code = static_cast<const uint8_t*>(kernel.source.scales)[index];
    } else {
      coded.scale.value = static_cast<const float*>(kernel.source.scales)[index];
    }
  }
  store_tokens(kernel.tokens, kernel.quantizer, kernel.element, place, coded);
}

DEVICE void run_item(const Activate& kernel, int64_t item) {
  const int width = kernel.z.columns / (kernel.activation.gated ? 2 : 1);
  const uint16_t* gate =
      static_cast<const uint16_t*>(kernel.z.data) + item / width * kernel.z.pitch + item % width;
  kernel.out[item] = kernel.activation(kernel.z.type, *gate, gate[kernel.z.columns - width]);
}

template <class Kernel>
void launch_on_rows(const Kernel& kernel, hipStream_t stream) {
  const int64_t jobs =
      int64_t{kernel.source.routes.count} * ceil_div(kernel.source.rows.columns, kJobColumns);
  launch_jobs(kernel, jobs, Kernel::kThreads * sizeof(uint32_t), stream);
}

void launch(const FindMaxima& kernel, hipStream_t stream) { launch_on_rows(kernel, stream); }
void launch(const Quantize& kernel, hipStream_t stream) { launch_on_rows(kernel, stream); }

void launch(const ImportCodes& kernel, hipStream_t stream) {
  launch_items(kernel, kernel.rows * kernel.tokens.steps * (kStep / kOctet), stream);
}

void launch(const Activate& kernel, hipStream_t stream) {
  launch_items(kernel, kernel.z.count * (kernel.z.columns / (kernel.activation.gated ? 2 : 1)), stream);
}

}  // namespace hip_backend
