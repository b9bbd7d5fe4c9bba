#include "scheme.h"

namespace cpu_backend {

Scheme read_scheme(const Call& call, const char* key) {
  const std::string_view name = moecheck_text(&call, key, "");
  const Type dtype = float_parameter(call, "dtype", name == "fp16" ? Type::Fp16 : Type::Bf16);
  const Type fp8 = moecheck_int(&call, "fnuz", 0) != 0 ? Type::E4m3Fnuz : Type::E4m3;
  const Storage wide{dtype};
  const Storage fp8_tensor{fp8, Coverage::Tensor};
  const Storage fp8_row{fp8, Coverage::Row};
  const Storage mxfp8{Type::E4m3, Coverage::Block, Type::E8m0, 1, 32};
  const Storage mxfp4{Type::E2m1, Coverage::Block, Type::E8m0, 1, 32};
  const Storage nvfp4{Type::E2m1, Coverage::Block, Type::E4m3, 1, 16};
  const Storage int8{Type::Int8, Coverage::Row};
  const struct {
    std::string_view name;
    Storage weights;
    Storage activations;
  } schemes[] = {
      {"bf16", wide, wide},
      {"fp16", wide, wide},
      {"fp8_tensor", fp8_tensor, fp8_tensor},
      {"fp8_channel", fp8_row, fp8_row},
      {"fp8_block", {fp8, Coverage::Block, Type::F32, 128, 128}, {fp8, Coverage::Block, Type::F32, 1, 128}},
      {"mxfp8", mxfp8, mxfp8},
      {"mxfp4", mxfp4, mxfp4},
      {"mxfp4_a8", mxfp4, mxfp8},
      {"mxfp4_a16", mxfp4, wide},
      {"nvfp4", nvfp4, nvfp4},
      {"int8", int8, int8},
      {"int4_a16", {Type::Uint4, Coverage::Block, dtype, 1, moecheck_int(&call, "group_size", 128)}, wide},
  };
  for (const auto& scheme : schemes) {
    if (scheme.name == name) return {dtype, scheme.weights, scheme.activations};
  }
  throw Unsupported("the scheme " + std::string(name));
}

}  // namespace cpu_backend
