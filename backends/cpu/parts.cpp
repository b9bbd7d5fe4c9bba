#include "parts.h"

#include <algorithm>

#include "activation.h"
#include "host.h"
#include "quantizer.h"

namespace cpu_backend {

Rows project(const Rows& a, const Operand& b) {
  Rows result(a.count, b.rows());
  if (a.values.empty()) return result;
  on_all_threads(blocks_in(b.rows(), kPanelRows), [&](int64_t index) {
    const int64_t first = index * kPanelRows;
    const Rows part = b.product(0, first, std::min(kPanelRows, b.rows() - first), a.values);
    for (int64_t row = 0; row < a.count; ++row) std::ranges::copy(part[row], result[row].begin() + first);
  });
  return result;
}

void run_quantize(const Call& call) {
  Rows x = load_rows(required_input(call, "x"));
  Quantizer(call, read_scheme(call).activations, "x_scale")
      .apply(x, {&required_output(call, "q"),
                 &required_output(call, "scale"),
                 {},
                 moecheck_output(&call, "scale2")});
}

void run_gemm(const Call& call) {
  const Scheme scheme = read_scheme(call);
  const DLTensor& codes = required_input(call, "a");
  Rows a(codes.shape[0], codes.shape[1] * (scheme.activations.element == Type::E2m1 ? 2 : 1));
  if (!a.values.empty()) Operand(call, "a", scheme.activations, a.width).dequantize(0, 0, a.values);
  store_values(&required_output(call, "out"), 0,
               project(a, Operand(call, "b", scheme.weights, a.width)).values);
}

void run_activation(const Call& call) {
  const Activation activation(call);
  const DLTensor& out = required_output(call, "out");
  Rows z = load_rows(required_input(call, "z"));
  const int64_t width = out.shape[1];
  for_each_row(z.count, z.width, [&](int64_t index) {
    const std::span<float> row = z[index];
    for (int64_t i = 0; i < width; ++i) row[i] = activation(row[i], row[z.width - width + i]);
    store_values(&out, index * width, row.first(width));
  });
}

}  // namespace cpu_backend
