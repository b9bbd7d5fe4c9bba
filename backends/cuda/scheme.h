// A scheme is a format of weights and a format of activations. This says what the kernels do with each pair.
#pragma once

#include "call.h"
#include "kernels/grouped_gemm.h"
#include "kernels/quantize.h"

namespace cuda_backend {

struct WeightFormat {
  std::string_view name;
  WeightCode code;
  bool integer = false;
  ScaleCode block_scales = ScaleCode::None;
  int block_columns = 0;
  int block_rows = 1;
  std::string_view outer_scales;  // how the name of the scales for whole rows ends; empty: there are none
};

struct Scheme {
  WeightFormat weights;
  ActivationFormat activations;
  Dtype dtype = Dtype::Bf16;

  // Whether the matrix unit takes 8-bit codes as they are. Otherwise both operands reach it in the dtype.
  bool multiplies_codes() const {
    return weights.code == WeightCode::E4m3 || weights.code == WeightCode::Int8;
  }
};

Scheme plain_scheme(Dtype dtype);
Scheme read_scheme(const Call& call);
Scheme read_shared_scheme(const Call& call);

// For the activations whose static scale, if the call has one, is named `static_scale`.
ActivationFormat choose_quantizer(const Scheme& scheme, const Call& call, const std::string& static_scale);

// The name in `moecheck list quantizers`.
const char* variant_name(Quantizer quantizer);

}  // namespace cuda_backend
