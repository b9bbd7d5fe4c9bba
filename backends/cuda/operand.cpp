#include "operand.h"

#include "errors.h"

namespace cuda_backend {
namespace {

// Whether the GEMM can gather its steps from where these 16-bit rows are.
bool has_whole_steps(const Rows& rows) {
  const int64_t pitch = rows.pitch * 2;
  return rows.columns * 2 % kStepBytes == 0 && reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 &&
         pitch % 16 == 0 && pitch >= 0 && pitch <= UINT32_MAX &&
         rows.count * pitch <= TokenOperand::kMaxBytes;
}

}  // namespace

Operand::Operand(Queue& queue, const Scheme& scheme, const std::string& static_scale, int64_t rows,
                 int used_columns)
    : queue_(queue),
      quantizer_(choose_quantizer(scheme, queue.call(), static_scale)),
      dtype_(scheme.dtype),
      static_scale_(queue.call().input<float>(static_scale)),
      rows_(rows),
      used_columns_(used_columns),
      columns_(round_up(used_columns, step_columns(scheme.weights))) {
  require(rows * columns_ * 2 <= TokenOperand::kMaxBytes, "a GEMM's input has more than 2^35 elements");
  if (quantizer_ == Quantizer::None || is_widened(quantizer_)) {
    values_ = queue.allocate<uint16_t>(rows * columns_);
    tokens_ = {.data = reinterpret_cast<uint8_t*>(values_), .pitch = 2U * columns_};
    if (quantizer_ == Quantizer::Nvfp4) tokens_.row_scales = static_scale_;
    return;
  }
  keep_codes();
  tokens_ = {.data = codes_, .pitch = static_cast<uint32_t>(columns_)};
  if (quantizer_ == Quantizer::Fp8Group) {
    tokens_.block_scales = float_scales();
  } else {
    tokens_.row_scales = quantizer_ == Quantizer::Fp8Static ? static_scale_ : float_scales();
    tokens_.row_scale_pitch = is_per_tensor() ? 0 : 1;
  }
}

int Operand::scales_in(int columns) const {
  return group_size(quantizer_) != 0 ? ceil_div(columns, group_size(quantizer_)) : 1;
}

void Operand::keep_codes() {
  if (codes_ != nullptr || quantizer_ == Quantizer::None) return;
  codes_ = queue_.allocate<uint8_t>(rows_ * code_bytes_in(columns_));
  scales_ = queue_.allocate<uint8_t>(rows_ * scales_in(columns_) * scale_bytes());
}

const float* Operand::find_maxima(const Rows& source, const Routes& counted) {
  auto* maxima = queue_.allocate<float>(rows_);
  queue_.add(FindRowMaxima{source, counted, maxima});
  if (is_per_tensor()) queue_.add(KeepLargest{maxima, rows_});
  return maxima;
}

void Operand::quantize(const Rows& source, const Routes& counted) {
  if (quantizer_ == Quantizer::None && has_whole_steps(source)) {
    tokens_ = {.data = static_cast<const uint8_t*>(source.data),
               .pitch = static_cast<uint32_t>(source.pitch * 2)};
    return;
  }
  const bool needs_maxima = quantizer_ == Quantizer::Fp8Tensor || quantizer_ == Quantizer::Fp8Token ||
                            quantizer_ == Quantizer::Int8Token;
  const float* given = needs_maxima ? find_maxima(source, counted) : static_scale_;
  queue_.add(Quantize{source, quantizer_, given, codes_, scales_, values_, columns_});
}

void Operand::copy_in(const std::string& name) {
  const Call& call = queue_.call();
  if (quantizer_ == Quantizer::None) return quantize(call.rows(name), every_row(rows_));
  const DLTensor& codes = call.tensor(name);
  const DLTensor& scales = call.tensor(name + "_scale");
  const int64_t scales_pitch = scales.ndim > 0 ? scales.strides[0] : 0;
  if (is_widened(quantizer_)) {
    queue_.add(Dequantize{quantizer_, static_cast<const uint8_t*>(codes.data),
                          static_cast<const uint8_t*>(scales.data), codes.strides[0], scales_pitch, rows_,
                          used_columns_, values_, columns_, dtype_});
    return;
  }
  const int row_scales = scales_in(columns_);
  queue_.add(
      CopyRows{codes.data, codes_, codes.strides[0], columns_, used_columns_, columns_, 1, every_row(rows_)});
  queue_.add(CopyRows{scales.data, scales_, scales_pitch, row_scales, row_scales, row_scales, scale_bytes(),
                      every_row(is_per_tensor() ? 1 : rows_)});
}

void Operand::copy_out(const std::string& codes, const std::string& scales, const Routes& routes) const {
  const Call& call = queue_.call();
  if (call.wants(codes)) {
    const int bytes = code_bytes_in(used_columns_);
    queue_.add(
        CopyRows{codes_, call.output<void>(codes), code_bytes_in(columns_), bytes, bytes, bytes, 1, routes});
  }
  if (call.wants(scales)) {
    const int count = scales_in(used_columns_);
    queue_.add(CopyRows{scales_, call.output<void>(scales), scales_in(columns_), count, count, count,
                        scale_bytes(), is_per_tensor() ? every_row(1) : routes});
  }
}

TokenOperand Operand::for_gemm(int routes_per_row) const {
  TokenOperand tokens = tokens_;
  tokens.rows_per_route = ceil_div<uint32_t>(TokenOperand::kOne, routes_per_row);
  return tokens;
}

}  // namespace cuda_backend
