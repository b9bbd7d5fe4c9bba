// The ops quantize, gemm and activation, on the kernels that the layer uses.
#include "errors.h"
#include "operand.h"
#include "ops.h"
#include "schedule.h"

namespace cuda_backend {

void add_quantize(Queue& queue) {
  const Rows x = queue.call().rows("x");
  require(x.count > 0 && x.columns > 0, "there is nothing to quantize");
  Operand operand(queue, read_scheme(queue.call()), "x_scale", x.count, x.columns);
  require(operand.quantizer() != Quantizer::None, "this scheme does not quantize its activations");
  operand.keep_codes();
  operand.quantize(x, every_row(x.count));
  operand.copy_out("q", "scale", every_row(x.count));
}

void add_gemm(Queue& queue, const PackedMatrix& b) {
  const Call& call = queue.call();
  const Routes routes = every_row(call.size("a", 0));
  require_fit(routes, b);
  if (routes.tokens == 0) return;
  const int columns = call.size("a", 1) * (is_four_bit(b.scheme().activations) ? 2 : 1);
  Operand a(queue, b.scheme(), "a_scale2", routes.tokens, columns);
  a.copy_in("a");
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
