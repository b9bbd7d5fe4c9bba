// The ops quantize, gemm and activation, on the kernels that the layer uses.
#include "errors.h"
#include "kernels/row_kernels.h"
#include "operand.h"
#include "ops.h"
#include "quantized_rows.h"
#include "schedule.h"

namespace cuda_backend {

void add_quantize(Queue& queue) {
  const Call& call = queue.call();
  const Rows x = call.rows("x");
  require(x.count > 0 && x.columns > 0, "there is nothing to quantize");
  const ActivationFormat format = choose_quantizer(read_scheme(call), call, "x_scale");
  add_quantizer(queue, {{x, every_row(x.count)},
                        call.input<float>("x_scale"),
                        quantized_output(call, format, "x", x.columns)});
}

void add_gemm(Queue& queue, const PackedMatrix& b) {
  const Call& call = queue.call();
  const Routes routes = every_row(call.size("a", 0));
  require_fit(routes, b);
  if (routes.tokens == 0) return;
  const int columns = call.size("a", 1) * (b.scheme().activations.is_four_bit() ? 2 : 1);
  Operand a(queue, b.scheme(), "a_scale2", routes.tokens, columns);
  if (b.scheme().activations.quantizer == Quantizer::None) {
    a.quantize(call.rows("a"), routes);
  } else {
    a.take_quantized("a", routes);
  }
  GroupedGemm gemm = schedule_gemm(queue, routes, b, true);
  gemm.weights = b.packed();
  gemm.tiles = b.used_tiles();
  gemm.tokens = a.for_gemm(1);
  gemm.results = {.raw = call.output<float>("out"), .columns = b.used_results()};
  queue.add(gemm);
}

void add_activation(Queue& queue) {
  const Call& call = queue.call();
  const Rows z = call.rows("z");
  require(z.dtype != Dtype::F32, "z must be bf16 or fp16");
  queue.add(Activate{z, queue.gpu().activation(call, z.dtype), call.output<uint16_t>("out")});
}

}  // namespace cuda_backend
