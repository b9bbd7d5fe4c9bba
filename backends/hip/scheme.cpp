#include "scheme.h"

namespace hip_backend {
namespace {

Scheme scheme_under(const Call& call, const std::string& key) {
  using enum Element;
  const Element dtype = call.text(call.has_param("dtype") ? "dtype" : key) == "fp16" ? Fp16 : Bf16;
  const Element fp8 = call.flag("fnuz") ? E4m3Fnuz : E4m3;
  return call.option<Scheme>(key,
                             {{"bf16", {dtype, dtype, dtype, WeightScales::None, Quantizer::None}},
                              {"fp16", {dtype, dtype, dtype, WeightScales::None, Quantizer::None}},
                              {"fp8_tensor", {dtype, fp8, fp8, WeightScales::Outer, Quantizer::Fp8Tensor}},
                              {"fp8_channel", {dtype, fp8, fp8, WeightScales::Outer, Quantizer::Fp8Row}},
                              {"fp8_block", {dtype, fp8, fp8, WeightScales::Block, Quantizer::Fp8Group}},
                              {"int8", {dtype, Int8, Int8, WeightScales::Outer, Quantizer::Int8Row}},
                              {"mxfp8", {dtype, E4m3, E4m3, WeightScales::Micro, Quantizer::Micro}},
                              {"mxfp4", {dtype, E2m1, E2m1, WeightScales::Micro, Quantizer::Micro}},
                              {"mxfp4_a8", {dtype, E2m1, E4m3, WeightScales::Micro, Quantizer::Micro}},
                              {"mxfp4_a16", {dtype, E2m1, dtype, WeightScales::Micro, Quantizer::None}}});
}

}  // namespace

bool Scheme::is_native(Target target) const {
  if (weights == dtype || weights == Element::Int8) return true;
  if (target == Target::Gfx942) return weights == Element::E4m3Fnuz;
  return tokens == Element::E4m3 || tokens == Element::E2m1;
}

Scheme read_scheme(const Call& call) { return scheme_under(call, "scheme"); }

Scheme read_shared_scheme(const Call& call) {
  return scheme_under(call, call.text("shared_scheme").empty() ? "scheme" : "shared_scheme");
}

}  // namespace hip_backend
