// What this backend does with each scheme.
#pragma once

#include "call.h"
#include "kernels/grouped_gemm.h"
#include "kernels/row_kernels.h"

namespace cuda_backend {

struct Scheme {
  std::string_view name;
  WeightCode weights;
  Quantizer activations;
  int block_columns = 0;          // of the weights' block scales; 0: there are none
  std::string_view outer_scales;  // how the name of their scales for whole rows ends; empty: there are none
  Dtype dtype = Dtype::Bf16;
};

// `key` is "scheme" or "shared_scheme".
Scheme read_scheme(const Call& call, const std::string& key = "scheme");

// For the activations whose static scale, if the call has one, is named `static_scale`.
Quantizer choose_quantizer(const Scheme& scheme, const Call& call, const std::string& static_scale);

// The name in docs/quantizers.md.
const char* variant_name(Quantizer quantizer);

}  // namespace cuda_backend
