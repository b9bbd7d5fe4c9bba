// Activations on their way into a GEMM.
#pragma once

#include "queue.h"
#include "scheme.h"

namespace cuda_backend {

// The routes that send each of `rows` rows to expert 0.
inline Routes every_row(int64_t rows) { return {.tokens = static_cast<int>(rows)}; }

// Rows of whole steps, and their scales.
class Operand {
 public:
  // Takes its memory from the queue. `static_scale` names the tensor that the call may have.
  Operand(Queue& queue, const Scheme& scheme, const std::string& static_scale, int64_t rows,
          int used_columns);

  // Keeps the codes and scales of a widened quantizer too, for copy_out().
  void keep_codes();

  // Only the rows that `counted` gives an expert have a part in a per-tensor scale.
  void quantize(const Rows& source, const Routes& counted);
  // From the call's tensors of a quantized matrix.
  void copy_in(const std::string& name);
  // To those of these two outputs that the call wants.
  void copy_out(const std::string& codes, const std::string& scales, const Routes& routes) const;

  Quantizer quantizer() const { return quantizer_; }
  uint8_t* codes() const { return codes_; }
  float* float_scales() const { return static_cast<float*>(scales_); }
  TokenOperand for_gemm(int routes_per_row) const;

 private:
  const float* find_maxima(const Rows& source, const Routes& counted);
  bool is_per_tensor() const {
    return quantizer_ == Quantizer::Fp8Tensor || quantizer_ == Quantizer::Fp8Static;
  }
  int scales_in(int columns) const;
  int code_bytes_in(int columns) const { return is_four_bit(quantizer_) ? ceil_div(columns, 2) : columns; }
  int scale_bytes() const { return is_widened(quantizer_) ? 1 : sizeof(float); }

  Queue& queue_;
  Quantizer quantizer_;
  Dtype dtype_;
  const float* static_scale_;
  int64_t rows_;
  int used_columns_;
  int columns_;
  uint8_t* codes_ = nullptr;
  void* scales_ = nullptr;
  uint16_t* values_ = nullptr;
  TokenOperand tokens_;
};

}  // namespace cuda_backend
