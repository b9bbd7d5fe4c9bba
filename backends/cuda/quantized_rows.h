// Quantized rows in a call's tensors, and the kernels that fill them.
#pragma once

#include "kernels/quantize.h"
#include "queue.h"

namespace cuda_backend {

// The inputs `name`, `name`_scale and `name`_scale2.
QuantizedRows quantized_input(const Call& call, const ActivationFormat& format, const std::string& name,
                              int columns);

// The outputs q, scale and scale2, whose leading axes are those of the input `like`.
QuantizedRows quantized_output(const Call& call, const ActivationFormat& format, const std::string& like,
                               int columns);

// Launches `args`, after the kernels that find a dynamic scale. Otherwise args.given is the static one.
void add_quantizer(Queue& queue, Quantize args);

}  // namespace cuda_backend
