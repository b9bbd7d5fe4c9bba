// The ops quantize, gemm, activation and layout, on the kernels that the layer uses.
#include <span>

#include "ops.h"

namespace hip_backend {
namespace {

TokenMatrix add_given_codes(Queue& queue, const Scheme& scheme) {
  const Call& call = queue.call();
  const int rows = call.size("a", 0);
  const int columns = call.size("a", 1) * 8 / bits_of(scheme.tokens);
  const DLTensor& codes = call.tensor("a");
  const DLTensor& scales = call.tensor("a_scale");
  const PlainCodes source{static_cast<uint8_t*>(codes.data), scales.data, codes.strides[0],
                          is_per_tensor(scheme.quantizer) ? 0 : scales.strides[0]};
  const TokenMatrix tokens = take_tokens(queue, scheme, rows, columns);
  queue.add(ImportCodes{source, rows, columns, scheme.quantizer, scheme.tokens, tokens});
  return tokens;
}

// Of the codes or the scales of w13 or w2, without padding.
Shuffle shuffle_of(const Call& call, const std::string& name, bool interleaved) {
  const DLTensor& tensor = call.tensor(name);
  const bool gated = name.find("w13") != std::string::npos && call.flag("gated", true);
  const RowOrder order{call.size(name, -2), gated, interleaved};
  const int columns = call.size(name, -1) * tensor.dtype.bits / 8;
  require(order.padded_rows() == order.rows, "AITER's layouts need whole tiles of rows");
  return {call.input<uint8_t>(name),
          call.output<uint8_t>("out_" + name),
          tensor.ndim == 3 ? call.size(name, 0) : 1,
          order,
          columns,
          columns};
}

}  // namespace

void add_quantize_op(Queue& queue) {
  const Call& call = queue.call();
  const Scheme scheme = read_scheme(call);
  const Rows x = call.rows("x");
  require(scheme.quantizer != Quantizer::None, "this scheme does not quantize its activations");
  require(x.count > 0 && x.columns > 0, "there is nothing to quantize");
  add_quantizer(queue, scheme, "x_scale", {x, plain_routes(x.count)}, {},
                find_plain_codes(call, scheme, x.columns, "q", "scale"));
}

void add_gemm_op(Queue& queue, const PackedMatrix& b) {
  const Call& call = queue.call();
  const Routes routes = plain_routes(call.size("a", 0));
  const TokenMatrix a = b.scheme().quantizer == Quantizer::None
                            ? add_tokens(queue, b.scheme(), "", {call.rows("a"), routes})
                            : add_given_codes(queue, b.scheme());
  Gemm gemm = make_gemm(queue, b, a, routes, plain_schedule(queue, routes.count));
  gemm.outputs.unweighted = call.output<float>("out");
  queue.add(gemm);
}

void add_activation_op(Queue& queue) {
  const Call& call = queue.call();
  const Rows z = call.rows("z");
  require(z.type != Element::F32, "z must be bf16 or fp16");
  queue.add(Activate{z, queue.device().activation({call, z.type}), call.output<uint16_t>("out")});
}

void add_layout_op(Queue& queue) {
  const Call& call = queue.call();
  const std::string layout(call.text("layout"));
  require(layout == "aiter" || layout == "aiter_a16w4" || layout == "aiter_a8w4",
          "it makes only AITER's layouts");
  const bool interleaved = layout == "aiter_a8w4";
  const bool has_micro_scales = read_scheme(call).weight_scales == WeightScales::Micro;
  for (const moecheck_tensor& input : std::span(call.abi().inputs, call.abi().input_count)) {
    const std::string name = input.name;
    const std::string bare = name.starts_with("shared_") && call.flag("shared_fused") ? name.substr(7) : name;
    if (bare == "w13" || bare == "w2") {
      const Shuffle codes = shuffle_of(call, name, interleaved);
      require(codes.columns % kPieceBytes == 0, "AITER's layouts need rows of a multiple of 16 bytes");
      queue.add(ShuffleCodes{codes});
    } else if (has_micro_scales && (bare == "w13_scale" || bare == "w2_scale")) {
      Shuffle scales = shuffle_of(call, name, interleaved);
      scales.padded_columns = round_up(scales.columns, kScaleColumnMultiple);
      queue.add(ShuffleMicroScales{scales});
    } else if (call.wants("out_" + name)) {
      queue.copy(call.output<void>("out_" + name), input.tensor.data, byte_count(input.tensor));
    }
  }
}

}  // namespace hip_backend
