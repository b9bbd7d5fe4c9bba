#include "kernels/quantize.cuh"
#include "kernels/routes.cuh"

namespace cuda_backend {
namespace {

struct QuantizedVector {
  uint2 codes;
  float scale;
  uint32_t scale_code = 0;  // of a widened quantizer
};

__device__ __forceinline__ Floats divided(Floats values, float divisor) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] /= divisor;
  return values;
}

// `static` and `vllm_native_tensor`, whose clamp turns NaN into the largest code.
__device__ QuantizedVector quantize_fp8_tensor(const Floats& values, float scale) {
  Floats y = times(values, __frcp_rn(scale));
#pragma unroll
  for (int i = 0; i < kVector; ++i) y[i] = fminf(y[i], kE4m3Max);
  return {encode_e4m3(y), scale};
}

// `fp8_token`
__device__ QuantizedVector quantize_fp8_token(const Floats& values, float largest) {
  const float quotient = largest / kE4m3Max;
  const float scale = quotient == 0 ? 1 : quotient;
  return {encode_e4m3(divided(values, scale)), scale};
}

// `int8_token_rne`
__device__ QuantizedVector quantize_int8(const Floats& values, float largest) {
  const float scale = fmaxf(largest, 1e-10F) / 127;
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    codes |= uint64_t{uint8_t(max(-128, min(__float2int_rn(values[i] / scale), 127)))} << 8 * i;
  }
  return {bit_cast<uint2>(codes), scale};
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
  const uint32_t code = (__float_as_uint(quotient) + 0x7fffff) >> 23;
  const float scale = decode_e8m0(code);
  const Floats y = times(values, __frcp_rn(scale));
  return {four_bit ? encode_e2m1(y) : encode_e4m3(y), scale, code};
}

// `ref`
__device__ QuantizedVector quantize_nvfp4(const Floats& values, float static_scale) {
  const float global = __frcp_rn(static_scale);
  const uint32_t code = encode_e4m3(global * (largest_magnitude<16 / kVector>(values) * (1 / kE2m1Max)));
  const float scale = decode_e4m3(code);
  const float divisor = scale * __frcp_rn(global);
  Floats y = times(values, divisor == 0 ? 0 : __frcp_rn(divisor));
#pragma unroll
  for (int i = 0; i < kVector; ++i) y[i] += 0.0F;  // drops the sign of a zero
  return {encode_e2m1(y), scale, code};
}

__device__ __forceinline__ QuantizedVector quantize(const Quantize& args, int64_t row, const Floats& values) {
  switch (args.quantizer) {
    case Quantizer::Fp8Group: {
      const float scale = fp8_group_scale(largest_magnitude<kFp8Group / kVector>(values));
      return {encode_e4m3(times(values, __frcp_rn(scale))), scale};
    }
    case Quantizer::Fp8Token:
      return quantize_fp8_token(values, args.given[row]);
    case Quantizer::Fp8Tensor:
      return quantize_fp8_tensor(values, fmaxf(*args.given / kE4m3Max, 1 / (512 * kE4m3Max)));
    case Quantizer::Fp8Static:
      return quantize_fp8_tensor(values, *args.given);
    case Quantizer::Int8Token:
      return quantize_int8(values, args.given[row]);
    case Quantizer::Nvfp4:
      return quantize_nvfp4(values, *args.given);
    default:
      return quantize_mx(values, is_four_bit(args.quantizer));
  }
}

__device__ __forceinline__ Packed dequantize(Quantizer quantizer, Dtype dtype, uint2 codes, float scale) {
  Floats values;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    values[i] = is_four_bit(quantizer) ? decode_e2m1(codes.x >> 4 * i)
                                       : decode_e4m3(bit_cast<uint64_t>(codes) >> 8 * i);
  }
  return pack(dtype, times(values, scale));
}

__device__ __forceinline__ void store_scale(const Quantize& args, int64_t vector, int64_t row, int column,
                                            const QuantizedVector& quantized) {
  const int group = group_size(args.quantizer);
  if (group == 0) {
    const bool per_row = args.quantizer == Quantizer::Fp8Token || args.quantizer == Quantizer::Int8Token;
    if (column == 0 && (per_row || row == 0)) static_cast<float*>(args.scales)[row] = quantized.scale;
  } else if ((column & (group - 1)) == 0) {
    const int64_t index = vector * kVector >> (__ffs(group) - 1);
    if (is_widened(args.quantizer)) {
      static_cast<uint8_t*>(args.scales)[index] = quantized.scale_code;
    } else {
      static_cast<float*>(args.scales)[index] = quantized.scale;
    }
  }
}

__global__ void quantize_rows(const __grid_constant__ Quantize args) {
  follow_previous_kernel();
  const int row_vectors = args.columns / kVector;
  const int64_t vectors = args.source.count * row_vectors;
  // Whole warps stay for the shuffles.
  for (int64_t vector = grid_thread(); vector < round_up<int64_t>(vectors, kWarpSize);
       vector += grid_threads()) {
    const int64_t row = min(vector, vectors - 1) / row_vectors;
    const int column = (vector - row * row_vectors) * kVector;
    const Floats values = load_floats(args.source, row, column);
    if (args.quantizer == Quantizer::None) {
      if (vector < vectors) store_aligned(args.values + vector * kVector, pack(args.source.dtype, values));
      continue;
    }
    const QuantizedVector quantized = quantize(args, row, values);
    if (vector >= vectors) continue;
    if (args.scales != nullptr) store_scale(args, vector, row, column, quantized);
    if (args.codes != nullptr && is_four_bit(args.quantizer)) {
      reinterpret_cast<uint32_t*>(args.codes)[vector] = quantized.codes.x;
    } else if (args.codes != nullptr) {
      reinterpret_cast<uint2*>(args.codes)[vector] = quantized.codes;
    }
    if (args.values != nullptr) {
      store_aligned(args.values + vector * kVector,
                    dequantize(args.quantizer, args.source.dtype, quantized.codes, quantized.scale));
    }
  }
}

__global__ void dequantize_rows(const __grid_constant__ Dequantize args) {
  follow_previous_kernel();
  for (int64_t index = grid_thread(); index < args.rows * args.columns; index += grid_threads()) {
    const int64_t row = index / args.columns;
    const int column = index % args.columns;
    float value = 0;
    if (column < args.used_columns) {
      const uint8_t* codes = args.codes + row * args.codes_pitch;
      const uint8_t scale = args.scales[row * args.scales_pitch + column / group_size(args.quantizer)];
      value = is_four_bit(args.quantizer) ? decode_e2m1(codes[column / 2] >> column % 2 * 4)
                                          : decode_e4m3(codes[column]);
      value *= args.quantizer == Quantizer::Nvfp4 ? decode_e4m3(scale) : decode_e8m0(scale);
    }
    args.values[index] = narrow(args.dtype, value);
  }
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
  for (int64_t row = blockIdx.x; row < args.source.count; row += gridDim.x) {
    float largest = 0;
    if (local_expert(args.routes, row / args.routes.slots, row % args.routes.slots) >= 0) {
      for (int column = threadIdx.x * kVector; column < args.source.columns;
           column += kRowThreads * kVector) {
        largest = fmaxf(largest, largest_magnitude<1>(load_floats(args.source, row, column)));
      }
    }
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

Grid beside_gemm(int64_t threads, const Stream& stream) {
  Grid grid = strided_grid(threads, stream);
  grid.beside_gemm = true;
  return grid;
}

}  // namespace

void launch(const Quantize& args, const Stream& stream) {
  launch_kernel(quantize_rows, beside_gemm(args.source.count * (args.columns / kVector), stream), stream,
                args);
}

void launch(const Dequantize& args, const Stream& stream) {
  launch_kernel(dequantize_rows, strided_grid(args.rows * args.columns, stream), stream, args);
}

void launch(const FindRowMaxima& args, const Stream& stream) {
  launch_kernel(find_row_maxima, beside_gemm(args.source.count * kRowThreads, stream), stream, args);
}

void launch(const KeepLargest& args, const Stream& stream) {
  launch_kernel(keep_largest, beside_gemm(std::min<int64_t>(args.count, 1), stream), stream, args);
}

}  // namespace cuda_backend
