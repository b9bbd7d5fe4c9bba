#include <cfloat>

#include "kernels/activation.cuh"
#include "kernels/quantize.cuh"
#include "kernels/routes.cuh"

namespace cuda_backend {
namespace {

struct QuantizedVector {
  uint2 codes;
  float block_scale = 1;
  uint32_t scale_code = 0;  // the block scale as a byte
};

__device__ __forceinline__ Floats divided(Floats values, float divisor) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] /= divisor;
  return values;
}

// Of a quantizer that has one.
__device__ __forceinline__ float row_scale(const Quantize& args, int row) {
  switch (args.result.format.quantizer) {
    case Quantizer::Fp8Tensor:
      return fmaxf(*args.given / kE4m3Max, 1 / (512 * kE4m3Max));
    case Quantizer::Fp8Token: {
      const float quotient = args.given[row] / kE4m3Max;
      return quotient == 0 ? 1 : quotient;
    }
    case Quantizer::Int8Token:
      return fmaxf(args.given[row], 1e-10F) / 127;
    case Quantizer::Nvfp4Token:
      return args.given[row] * (1 / (kE4m3Max * kE2m1Max));
    default:
      return *args.given;
  }
}

// `static` and `vllm_native_tensor`, whose clamp turns NaN into the largest code.
__device__ __forceinline__ uint2 quantize_fp8_tensor(const Floats& values, float scale) {
  Floats y = times(values, __frcp_rn(scale));
#pragma unroll
  for (int i = 0; i < kVector; ++i) y[i] = fminf(y[i], kE4m3Max);
  return encode_e4m3(y);
}

// The e8m0 code of the power of two at or above it.
__device__ __forceinline__ uint32_t exponent_above(float value) {
  return (__float_as_uint(value) + 0x7fffff) >> 23;
}

__device__ __forceinline__ QuantizedVector quantize_fp8_group(const Floats& values,
                                                              const ActivationFormat& format) {
  float largest = largest_magnitude<1>(values);
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance * kVector < format.group)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (format.quantizer == Quantizer::Fp8Dispatch) {
    largest = fmaxf(largest, 1e-4F);
    return {encode_e4m3(times(values, kE4m3Max / largest)), largest * (1 / kE4m3Max)};
  }
  const float scale = fp8_group_scale(largest);
  if (format.quantizer == Quantizer::Fp8Group) return {encode_e4m3(times(values, __frcp_rn(scale))), scale};
  const uint32_t code = exponent_above(scale);
  Floats y = times(values, __frcp_rn(__uint_as_float(code << 23)));
#pragma unroll
  for (int i = 0; i < kVector; ++i) y[i] = fmaxf(y[i], -kE4m3Max);  // NaN becomes the lowest code
  return {encode_e4m3(y), __uint_as_float(code << 23), code};
}

__device__ __forceinline__ uint2 encode_int8(const Floats& y) {
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i)
    codes |= uint64_t{uint8_t(max(-128, min(__float2int_rn(y[i]), 127)))} << 8 * i;
  return bit_cast<uint2>(codes);
}

__device__ __forceinline__ uint2 encode_e2m1(const Floats& y) {
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) codes |= cuda_backend::encode_e2m1(y[i]) << 4 * i;
  return {codes, 0};
}

// `rceil`
__device__ QuantizedVector quantize_mx(const Floats& values, bool four_bit) {
  const float quotient = largest_magnitude<32 / kVector>(values) / (four_bit ? kE2m1Max : kE4m3Max);
  const uint32_t code = exponent_above(quotient);
  const float scale = decode_e8m0(code);
  const Floats y = times(values, __frcp_rn(scale));
  return {four_bit ? encode_e2m1(y) : encode_e4m3(y), scale, code};
}

// `ref`
__device__ QuantizedVector quantize_nvfp4(const Floats& values, float global) {
  const uint32_t code = encode_e4m3(global * (largest_magnitude<16 / kVector>(values) * (1 / kE2m1Max)));
  const float scale = decode_e4m3(code);
  const float divisor = scale * __frcp_rn(global);
  Floats y = times(values, divisor == 0 ? 0 : __frcp_rn(divisor));
#pragma unroll
  for (int i = 0; i < kVector; ++i) y[i] += 0.0F;  // drops the sign of a zero
  return {encode_e2m1(y), scale, code};
}

__device__ __forceinline__ QuantizedVector quantize(const Quantize& args, int row, const Floats& values) {
  const ActivationFormat& format = args.result.format;
  if (format.block_scale_code() == ScaleCode::F32) return quantize_fp8_group(values, format);
  if (format.block_scale_code() == ScaleCode::E8m0) return quantize_mx(values, format.is_four_bit());
  const float scale = row_scale(args, row);
  if (format.is_nvfp4())
    return quantize_nvfp4(values, fminf(__frcp_rn(scale), format.is_per_row() ? FLT_MAX : INFINITY));
  if (format.is_per_tensor()) return {quantize_fp8_tensor(values, scale)};
  const Floats y = divided(values, scale);
  return {format.quantizer == Quantizer::Int8Token ? encode_int8(y) : encode_e4m3(y)};
}

__device__ __forceinline__ Floats decode(const ActivationFormat& format, uint2 codes) {
  const auto bytes = bit_cast<uint64_t>(codes);
  const auto each = [](auto value_at) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = value_at(i);
    return values;
  };
  if (format.is_four_bit()) return each([&](int i) { return decode_e2m1(codes.x >> 4 * i); });
  if (format.quantizer == Quantizer::Int8Token) return each([&](int i) { return int8_t(bytes >> 8 * i); });
  return each([&](int i) { return decode_e4m3(bytes >> 8 * i); });
}

// The codes of one vector, which may be cut short by the end of its row, and need not be aligned.
class CodeBytes {
 public:
  __device__ __forceinline__ CodeBytes(const QuantizedRows& rows, int row, int column)
      : address_(rows.codes + row * rows.codes_pitch + rows.format.code_bytes(column)),
        count_(rows.format.code_bytes(max(0, min(rows.columns - column, kVector)))) {}

  __device__ __forceinline__ uint2 load() const {
    if (is_one<uint2>()) return *reinterpret_cast<const uint2*>(address_);
    if (is_one<uint32_t>()) return {*reinterpret_cast<const uint32_t*>(address_), 0};
    uint64_t bytes = 0;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) bytes |= uint64_t{address_[i]} << 8 * i;
    return bit_cast<uint2>(bytes);
  }

  __device__ __forceinline__ void store(uint2 codes) const {
    if (is_one<uint2>()) {
      *reinterpret_cast<uint2*>(address_) = codes;
    } else if (is_one<uint32_t>()) {
      *reinterpret_cast<uint32_t*>(address_) = codes.x;
    } else {
#pragma unroll 1
      for (int i = 0; i < count_; ++i) address_[i] = bit_cast<uint64_t>(codes) >> 8 * i;
    }
  }

 private:
  template <class Word>
  __device__ __forceinline__ bool is_one() const {
    return count_ == sizeof(Word) && reinterpret_cast<uintptr_t>(address_) % sizeof(Word) == 0;
  }

  uint8_t* address_;
  int count_;
};

__device__ __forceinline__ int group_of(const ActivationFormat& format, int column) {
  return column >> (__ffs(format.group) - 1);
}

__device__ __forceinline__ bool starts_group(const ActivationFormat& format, int column) {
  return (column & (format.group - 1)) == 0;
}

__device__ __forceinline__ void store_block_scale(const QuantizedRows& rows, int row, int column,
                                                  const QuantizedVector& quantized) {
  const int group = group_of(rows.format, column);
  const int64_t index = rows.scale_layout.index(row, group);
  if (rows.format.block_scale_code() == ScaleCode::F32 && !rows.scale_layout.packed) {
    static_cast<float*>(rows.block_scales)[index] = quantized.block_scale;
    return;
  }
  uint8_t* byte = static_cast<uint8_t*>(rows.block_scales) + index;
  *byte = quantized.scale_code;
  if (!rows.scale_layout.packed || column + rows.format.group < rows.columns) return;
  for (int unused = 1; unused < 4 - group % 4; ++unused) byte[unused] = 0;
}

__device__ __forceinline__ Floats load_input(const QuantizerInput& input, int row, int column) {
  if (input.activation.gate_table == nullptr) return load_floats(input.rows, row, column);
  return unpack(input.rows.dtype, activate_vector(input.activation, input.rows, row, column));
}

// kPlain: every row is taken as it is. A small call mostly waits for its code, so that form is kept short.
template <bool kPlain>
__global__ void quantize_rows(const __grid_constant__ Quantize args) {
  follow_previous_kernel();
  const QuantizedRows& result = args.result;
  const ActivationFormat& format = result.format;
  if (grid_thread() == 0 && format.is_per_tensor() && result.row_scales != nullptr)
    *result.row_scales = row_scale(args, 0);
  for_each_vector<kPlain>(args.input.routes, result.columns, [&](int row, int column) {
    Floats values = kPlain ? load_floats(args.input.rows, row, column) : load_input(args.input, row, column);
    if (format.quantizer != Quantizer::None) {
      const QuantizedVector quantized = quantize(args, row, values);
      if (column >= result.columns) return;
      if (result.codes != nullptr) CodeBytes(result, row, column).store(quantized.codes);
      if (result.block_scales != nullptr && starts_group(format, column))
        store_block_scale(result, row, column, quantized);
      if (column == 0 && format.is_per_row()) result.row_scales[row] = row_scale(args, row);
      if (args.values == nullptr) return;
      values = times(decode(format, quantized.codes), quantized.block_scale);
    }
    if (column < result.columns)
      store_aligned(args.values + int64_t{row} * result.columns + column,
                    pack(args.input.rows.dtype, values));
  });
}

// The commonest case, as short code that keeps up with main memory: whole, aligned groups of 128 to e4m3.
constexpr int kGroupLanes = kFp8Group / kVector / 2;

bool is_whole_fp8_groups(const Quantize& args) {
  const Rows& rows = args.input.rows;
  const QuantizedRows& result = args.result;
  const auto is_aligned = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % sizeof(Packed) == 0;
  };
  return result.format.quantizer == Quantizer::Fp8Group && result.format.group == kFp8Group &&
         rows.dtype != Dtype::F32 && rows.columns == result.columns && rows.columns % kFp8Group == 0 &&
         is_aligned(rows.data) && rows.pitch % kVector == 0 &&
         rows.count * rows.columns <= int64_t{kFp8Group} << 27 && args.values == nullptr &&
         result.codes != nullptr && is_aligned(result.codes) && result.codes_pitch == result.columns &&
         result.block_scales != nullptr &&
         result.scale_layout.row_pitch == static_cast<uint32_t>(rows.columns / kFp8Group) &&
         result.scale_layout.group_pitch == 1 && result.scale_layout.run_gap == 0 &&
         !result.scale_layout.packed;
}

struct QuantizeGroups {
  const uint16_t* values;
  uint4* codes;
  float* scales;
  int64_t pitch;
  uint32_t row_groups;
  uint32_t groups;
  Dtype dtype;
  bool input_ready;
};

__global__ void quantize_groups(const __grid_constant__ QuantizeGroups args) {
  let_next_kernel_start();
  const uint32_t lane = threadIdx.x % kGroupLanes;
  const uint32_t in_warp = threadIdx.x % kWarpSize / kGroupLanes;
  for (uint32_t first = grid_thread() / kGroupLanes - in_warp; first < args.groups;
       first += grid_threads() / kGroupLanes) {
    const uint32_t group = min(first + in_warp, args.groups - 1);
    const uint32_t column = group % args.row_groups * kFp8Group + lane * 2 * kVector;
    const uint16_t* from = args.values + group / args.row_groups * args.pitch + column;
    if (!args.input_ready) wait_for_previous_kernel();
    const Packed packed[] = {load_aligned(from), load_aligned(from + kVector)};
    const Floats low = unpack(args.dtype, packed[0]);
    const Floats high = unpack(args.dtype, packed[1]);
    const float scale = fp8_group_scale(
        largest_in_lanes<kGroupLanes>(fmaxf(largest_magnitude<1>(low), largest_magnitude<1>(high))));
    const float factor = fp8_group_factor(scale);
    const uint2 codes[] = {encode_e4m3(times(low, factor)), encode_e4m3(times(high, factor))};
    args.codes[group * kGroupLanes + lane] = {codes[0].x, codes[0].y, codes[1].x, codes[1].y};
    if (lane == 0) args.scales[group] = scale;
  }
  wait_for_previous_kernel();
}

__global__ void load_quantized(const __grid_constant__ LoadQuantized args) {
  follow_previous_kernel();
  const QuantizedRows& source = args.source;
  const ActivationFormat& format = source.format;
  for_each_vector<false>(args.routes, args.columns, [&](int row, int column) {
    if (column >= args.columns) return;
    float scale = 1;
    if (format.group != 0 && column < source.columns) {
      scale =
          load_scale(source.block_scales, source.scale_layout.index(row, group_of(format, column)),
                     source.scale_layout.packed ? ScaleCode::E8m0 : format.block_scale_code(), args.dtype);
    }
    const int64_t first = int64_t{row} * args.columns + column;
    if (args.block_scales != nullptr && starts_group(format, column))
      args.block_scales[first / kFp8Group] = scale;
    if (args.codes == nullptr && args.values == nullptr) return;
    const uint2 codes = CodeBytes(source, row, column).load();
    if (args.codes != nullptr) *reinterpret_cast<uint2*>(args.codes + first) = codes;
    if (args.values == nullptr) return;
    store_aligned(args.values + first, first_values(pack(args.dtype, times(decode(format, codes), scale)),
                                                    source.columns - column));
  });
}

__device__ __forceinline__ float largest_in_block(float value) {
  __shared__ uint32_t of_warps[kRowThreads / kWarpSize];
  __syncthreads();
  // Magnitudes are in the order of their bits.
  const uint32_t of_warp = __reduce_max_sync(kAllLanes, __float_as_uint(value));
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kAllLanes, of_warps[threadIdx.x % (kRowThreads / kWarpSize)]));
}

__global__ void find_row_maxima(const __grid_constant__ FindRowMaxima args) {
  follow_previous_kernel();
  const QuantizerInput& input = args.input;
  for (int64_t row = blockIdx.x; row < input.rows.count; row += gridDim.x) {
    if (!has_expert(input.routes, row)) {
      if (threadIdx.x == 0) args.maxima[row] = 0;
      continue;
    }
    float largest = 0;
    for (int column = threadIdx.x * kVector; column < input.columns(); column += kRowThreads * kVector)
      largest = fmaxf(largest, largest_magnitude<1>(load_input(input, row, column)));
    largest = largest_in_block(largest);
    if (threadIdx.x == 0) args.maxima[row] = largest;
  }
}

__global__ void keep_largest(const __grid_constant__ KeepLargest args) {
  follow_previous_kernel();
  float largest = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < args.count; i += kRowThreads) largest = fmaxf(largest, args.values[i]);
  largest = largest_in_block(largest);
  if (threadIdx.x == 0) args.values[0] = largest;
}

Grid beside_gemm(Grid grid) {
  grid.beside_gemm = true;
  return grid;
}

}  // namespace

void launch(const Quantize& args, const Stream& stream) {
  Grid grid = beside_gemm(vector_grid(args.input.routes, args.result.columns, stream));
  grid.blocks = std::max<int64_t>(grid.blocks, 1);  // a tensor without rows has a scale too
  const Routes& routes = args.input.routes;
  const bool plain =
      args.input.activation.gate_table == nullptr && routes.ids == nullptr && !routes.groups.exist();
  if (plain && is_whole_fp8_groups(args)) {
    const Rows& rows = args.input.rows;
    const uint32_t row_groups = rows.columns / kFp8Group;
    const uint32_t groups = rows.count * row_groups;
    return launch_kernel(
        quantize_groups, beside_gemm(strided_grid(int64_t{groups} * kGroupLanes, stream)), stream,
        QuantizeGroups{static_cast<const uint16_t*>(rows.data), reinterpret_cast<uint4*>(args.result.codes),
                       static_cast<float*>(args.result.block_scales), rows.pitch, row_groups, groups,
                       rows.dtype, args.input_ready});
  }
  launch_kernel(plain ? quantize_rows<true> : quantize_rows<false>, grid, stream, args);
}

void launch(const LoadQuantized& args, const Stream& stream) {
  launch_kernel(load_quantized, beside_gemm(vector_grid(args.routes, args.columns, stream)), stream, args);
}

void launch(const FindRowMaxima& args, const Stream& stream) {
  launch_kernel(find_row_maxima, beside_gemm(strided_grid(args.input.rows.count * kRowThreads, stream)),
                stream, args);
}

void launch(const KeepLargest& args, const Stream& stream) {
  launch_kernel(keep_largest, beside_gemm({1}), stream, args);
}

}  // namespace cuda_backend
