#include "operand.h"

#include "errors.h"
#include "kernels/row_kernels.h"
#include "quantized_rows.h"

namespace cuda_backend {

Operand::Operand(Queue& queue, const Scheme& scheme, const std::string& static_scale, int64_t rows,
                 int used_columns)
    : queue_(queue),
      dtype_(scheme.dtype),
      static_scale_(queue.call().input<float>(static_scale)),
      rows_(rows),
      used_columns_(used_columns),
      multiplies_codes_(scheme.multiplies_codes()),
      quantized_{choose_quantizer(scheme, queue.call(), static_scale),
                 round_up(used_columns, step_columns(scheme.weights.code))} {
  const uint32_t columns = quantized_.columns;
  require(rows * columns * 2 <= TokenOperand::kMaxBytes, "a GEMM's input has more than 2^35 elements");
  if (multiplies_codes_) {
    keep_codes();
    tokens_ = {quantized_.codes, columns, static_cast<float*>(quantized_.block_scales),
               quantized_.scale_layout};
  } else {
    values_ = queue.allocate<uint16_t>(rows * columns);
    tokens_ = {reinterpret_cast<uint8_t*>(values_), 2 * columns};
  }
  if (format().is_per_row() || format().is_per_tensor())
    quantized_.row_scales = queue.allocate<float>(format().is_per_row() ? rows : 1);
  const bool is_static = format().quantizer == Quantizer::Fp8Static || format().quantizer == Quantizer::Nvfp4;
  tokens_.row_scales = is_static ? static_scale_ : quantized_.row_scales;
  tokens_.row_scale_pitch = format().is_per_row() ? 1 : 0;
}

void Operand::keep_codes() {
  if (quantized_.codes != nullptr || format().quantizer == Quantizer::None) return;
  quantized_.codes_pitch = format().code_bytes(quantized_.columns);
  quantized_.codes = queue_.allocate<uint8_t>(rows_ * quantized_.codes_pitch);
  quantized_.scale_layout.row_pitch = format().groups(quantized_.columns);
  if (format().group != 0)
    quantized_.block_scales = queue_.allocate<float>(rows_ * quantized_.scale_layout.row_pitch);
}

// If the GEMM can gather its steps from where these rows are, it will.
bool Operand::read_in_place(const void* data, int64_t pitch_bytes, int row_bytes) {
  const bool can = row_bytes % kStepBytes == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
                   pitch_bytes % 16 == 0 && pitch_bytes >= 0 && pitch_bytes <= UINT32_MAX &&
                   rows_ * pitch_bytes <= TokenOperand::kMaxBytes;
  if (!can) return false;
  tokens_.data = static_cast<const uint8_t*>(data);
  tokens_.pitch = pitch_bytes;
  return true;
}

void Operand::quantize(const Rows& source, const Routes& routes, bool source_ready) {
  if (format().quantizer == Quantizer::None &&
      read_in_place(source.data, source.pitch * 2, source.columns * 2))
    return;
  // Looking a route up delays its row, which pays only where many have no expert.
  const bool looks_up =
      format().quantizer == Quantizer::Fp8Tensor || routes.groups.exist() || routes.expert_map != nullptr;
  add_quantizer(
      queue_,
      {{source, looks_up ? routes : every_row(rows_)}, static_scale_, quantized_, values_, source_ready});
}

void Operand::take_quantized(const std::string& name, const Routes& routes) {
  const QuantizedRows given = quantized_input(queue_.call(), format(), name, used_columns_);
  if (given.row_scales != nullptr) tokens_.row_scales = given.row_scales;
  LoadQuantized load{
      .source = given, .routes = routes, .values = values_, .columns = quantized_.columns, .dtype = dtype_};
  if (multiplies_codes_ && !read_in_place(given.codes, given.codes_pitch, used_columns_))
    load.codes = quantized_.codes;
  if (multiplies_codes_ && given.scale_layout.packed) {
    load.block_scales = static_cast<float*>(quantized_.block_scales);
  } else if (multiplies_codes_) {
    tokens_.block_scales = static_cast<const float*>(given.block_scales);
    tokens_.scale_layout = given.scale_layout;
  }
  if (load.values != nullptr || load.codes != nullptr || load.block_scales != nullptr) queue_.add(load);
}

void Operand::copy_out(const std::string& codes, const std::string& scales, const Routes& routes) const {
  const Call& call = queue_.call();
  if (call.wants(codes)) {
    const int bytes = format().code_bytes(used_columns_);
    queue_.add(CopyRows{quantized_.codes, call.output<void>(codes), quantized_.codes_pitch, bytes, bytes,
                        bytes, 1, routes});
  }
  if (!call.wants(scales)) return;
  if (format().group == 0) {
    return queue_.add(CopyRows{quantized_.row_scales, call.output<void>(scales), 1, 1, 1, 1, sizeof(float),
                               format().is_per_tensor() ? every_row(1) : routes});
  }
  const int count = format().groups(used_columns_);
  const int bytes = format().block_scale_code() == ScaleCode::F32 ? sizeof(float) : 1;
  queue_.add(CopyRows{quantized_.block_scales, call.output<void>(scales), quantized_.scale_layout.row_pitch,
                      count, count, count, bytes, routes});
}

TokenOperand Operand::for_gemm(int routes_per_row) const {
  TokenOperand tokens = tokens_;
  tokens.rows_per_route = ceil_div<uint32_t>(TokenOperand::kOne, routes_per_row);
  return tokens;
}

}  // namespace cuda_backend
