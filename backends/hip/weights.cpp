#include "weights.h"

#include <utility>

namespace hip_backend {

PackedMatrix::PackedMatrix(const Call& call, const Scheme& scheme, std::string name, bool gated,
                           bool with_shared)
    : scheme_(scheme),
      name_(std::move(name)),
      with_shared_(with_shared),
      own_experts_(call.tensor(name_).ndim == 3 ? call.size(name_, 0) : 1),
      columns_(call.size(name_, -1) * (scheme.weights == Element::E2m1 ? 2 : 1)) {
  // As AITER does: `aiter_a8w4` for FP4 under wider activations, and otherwise `aiter`.
  const bool interleaved = scheme.weights == Element::E2m1 && scheme.tokens != Element::E2m1;
  packed_ = {{call.size(name_, -2), gated, interleaved}, ceil_div(columns_, kStep), scheme.weights};
  require(packed_.order.results() > 0 && columns_ > 0, "'" + name_ + "' is empty");
  require(!gated || scheme.weight_scales != WeightScales::Block || packed_.order.results() % kSide == 0,
          "fp8_block needs an intermediate size that is a multiple of 16");
}

// b13 for w13, and shared_b2 for shared_w2.
std::string PackedMatrix::bias_name() const {
  const size_t letter = name_.rfind('w');
  return letter == std::string::npos ? "" : std::string(name_).replace(letter, 1, "b");
}

void PackedMatrix::allocate(const Call& call) {
  const size_t rows = static_cast<size_t>(experts()) * packed_.order.padded_rows();
  const auto add = [&](size_t size) { return memory_.emplace_back(allocate_device_memory(size)).get(); };
  const auto bytes = [&](size_t count) { return static_cast<uint8_t*>(add(count)); };
  const auto floats = [&](size_t count) { return static_cast<float*>(add(count * sizeof(float))); };
  packed_.codes = bytes(rows * packed_.row_bytes());
  if (scheme_.weight_scales == WeightScales::Outer) packed_.row_scales = floats(rows);
  if (scheme_.weight_scales == WeightScales::Block)
    packed_.step_scales = floats(rows / kSide * packed_.steps);
  if (scheme_.weight_scales == WeightScales::Micro)
    packed_.micro_scales = bytes(rows * packed_.micro_columns());
  if (call.has(bias_name())) packed_.bias = floats(rows);
}

void PackedMatrix::pack_experts(const Call& call, const std::string& prefix, int first, int count,
                                hipStream_t stream) const {
  if (count == 0) return;
  const RowOrder& order = packed_.order;
  const int64_t row = int64_t{first} * order.padded_rows();
  const std::string scales = prefix + name_ + "_scale";
  launch(ShuffleCodes{{call.input<uint8_t>(prefix + name_), packed_.codes + row * packed_.row_bytes(), count,
                       order, columns_ * bits_of(packed_.element) / 8, packed_.row_bytes()}},
         stream);
  if (packed_.micro_scales != nullptr) {
    launch(
        ShuffleMicroScales{{call.input<uint8_t>(scales), packed_.micro_scales + row * packed_.micro_columns(),
                            count, order, call.size(scales, -1), packed_.micro_columns()}},
        stream);
  }
  if (packed_.step_scales != nullptr) {
    launch(SpreadRowValues{call.input<float>(scales), packed_.step_scales + row / kSide * packed_.steps,
                           count, order, kStep, kSide, packed_.steps},
           stream);
  }
  if (packed_.row_scales != nullptr) {
    const auto each = static_cast<int>(element_count(call.tensor(scales)) / count);
    launch(
        SpreadRowValues{call.input<float>(scales), packed_.row_scales + row, count, order, order.rows / each},
        stream);
  }
  if (packed_.bias != nullptr)
    launch(SpreadRowValues{call.input<float>(prefix + bias_name()), packed_.bias + row, count, order},
           stream);
}

void PackedMatrix::pack(const Call& call, hipStream_t stream) {
  if (memory_.empty()) allocate(call);
  pack_experts(call, "", 0, own_experts_, stream);
  if (with_shared_) pack_experts(call, "shared_", own_experts_, 1, stream);
}

Weights::Weights(const Call& call) {
  if (call.op() == "gemm") matrices_.try_emplace("b", call, read_scheme(call), "b", false);
  if (call.op() != "moe_layer") return;
  const bool fused = call.has("shared_w13") && call.flag("shared_fused");
  for (const std::string name : {"w13", "w2"}) {
    const bool gated = name == "w13" && call.flag("gated", true);
    matrices_.try_emplace(name, call, read_scheme(call), name, gated, fused);
    if (const std::string shared = "shared_" + name; call.has(shared) && !fused)
      matrices_.try_emplace(shared, call, read_shared_scheme(call), shared, gated);
  }
}

void Weights::pack(const Call& call, hipStream_t stream) {
  for (auto& [name, matrix] : matrices_) matrix.pack(call, stream);
}

}  // namespace hip_backend
