// Activations on their way into a GEMM.
#pragma once

#include "queue.h"
#include "scheme.h"

namespace cuda_backend {

// Rows of whole steps, and their scales.
class Operand {
 public:
  // Takes its memory from the queue. `static_scale` names the tensor that the call may have.
  Operand(Queue& queue, const Scheme& scheme, const std::string& static_scale, int64_t rows,
          int used_columns);

  // Keeps codes and scales even where the GEMM reads 16-bit values, for copy_out().
  void keep_codes();

  // Only the rows that `routes` gives an expert are needed, and have a part in a per-tensor scale.
  // The source may have zeros after the used columns, up to a whole step. `source_ready`: no kernel of this
  // call writes it.
  void quantize(const Rows& source, const Routes& routes, bool source_ready = false);
  // From the call's tensors of that name, which the GEMM reads in place where it can.
  void take_quantized(const std::string& name, const Routes& routes);
  // To those of these two outputs that the call wants.
  void copy_out(const std::string& codes, const std::string& scales, const Routes& routes) const;

  const QuantizedRows& quantized() const { return quantized_; }
  TokenOperand for_gemm(int routes_per_row) const;

 private:
  const ActivationFormat& format() const { return quantized_.format; }
  bool read_in_place(const void* data, int64_t pitch_bytes, int row_bytes);

  Queue& queue_;
  Dtype dtype_;
  const float* static_scale_;
  int64_t rows_;
  int used_columns_;
  bool multiplies_codes_;
  QuantizedRows quantized_;
  uint16_t* values_ = nullptr;
  TokenOperand tokens_;
};

}  // namespace cuda_backend
