// In a layer or a GEMM, the kernel reads what the faulty preparation wrote. The op `layout` shows that
// itself.
#include <array>

#include "backends/faulty/faults/tables.h"
#include "reference/layouts/maps.h"

namespace moecheck::faulty {
namespace {

constexpr int64_t kShuffleRows = 32;

// Calls `change` on each expert's arranged scales.
void change_arranged_scales(const Call& call, TensorMap& outputs,
                            const std::function<Tensor(const Tensor& arranged, int64_t columns)>& change) {
  if (call.op != Op::Layout) return;
  for (const std::string name : {"w13_scale", "w2_scale"}) {
    const int64_t columns = call.problem.experts->types().at(name).shape.at(1);
    Tensor& stacked = outputs.at("out_" + name);
    stacked = stacked.clone();
    for (int64_t expert = 0; expert < stacked.dim(0); ++expert) {
      const Tensor changed = change(stacked[expert], columns);
      std::ranges::copy(changed.bytes(), stacked[expert].mutable_bytes().begin());
    }
  }
}

void read_uninterleaved_scales(const Call& /*call*/, Half /*half*/, Matrix& weight) {
  IndexMap written(weight.block_scale.shape());
  if (written.rows() % 128 != 0 || written.cols() % 4 != 0) return;
  IndexMap expected = written;
  layouts::trtllm_shuffle_rows(written, 128);
  layouts::trtllm_shuffle_scales(expected, 128);
  weight.block_scale = expected.invert(written.apply(weight.block_scale));
}

void omit_interleave(const Call& call, TensorMap& outputs) {
  change_arranged_scales(call, outputs, [](const Tensor& arranged, int64_t /*columns*/) {
    IndexMap interleave(arranged.shape());
    layouts::swizzle_scales(interleave);
    return interleave.invert(arranged);
  });
}

// Moves each group of shuffled rows to where it would be without padding. Earlier groups stay whole.
Tensor with_unpadded_stride(const Tensor& shuffled, int64_t columns) {
  Tensor written(shuffled.dtype(), shuffled.shape());
  const int64_t group = kShuffleRows * round_up(columns, 8);
  for (int64_t index = shuffled.size() / group - 1; index >= 0; --index) {
    std::ranges::copy(shuffled.bytes().subspan(index * group, group),
                      written.mutable_bytes().begin() + index * kShuffleRows * columns);
  }
  return written;
}

void read_misplaced_scales(const Call& /*call*/, Half /*half*/, Matrix& weight) {
  IndexMap shuffle(weight.block_scale.shape());
  layouts::aiter_e8m0_shuffle(shuffle);
  weight.block_scale =
      shuffle.invert(with_unpadded_stride(shuffle.apply(weight.block_scale), weight.block_scale.dim(1)));
}

bool has_unpadded_scale_rows(const Call& call) {
  if (call.scheme.weights.scale != &kE8m0 || call.scheme.weights.element != &kE2m1) return false;
  if (call.op == Op::Gemm) return call.problem.find("b_scale").dim(1) % 8 != 0;
  return (call.is_layer() || call.layout.starts_with("aiter")) &&
         (call.layer.hidden % 256 != 0 || call.layer.intermediate % 256 != 0);
}

void shift_up_half(const Call& call, std::span<float> z) {
  const std::span<float> up = z.last(z.size() / 2);
  if (std::ssize(up) != call.layer.intermediate) return;
  std::fill(std::shift_left(up.begin(), up.end(), std::min(intermediate_padding(call), std::ssize(up))),
            up.end(), 0.0F);
}

// Calls `change` on each expert's bytes, if the tensor has one row for each of W13's.
void change_w13_rows(std::string_view name, const Tensor& stacked,
                     const std::function<void(std::span<std::byte>)>& change) {
  if (name.find("13") == std::string_view::npos || stacked.rank() < 2 || stacked.dim(1) % 2 != 0) return;
  for (int64_t expert = 0; expert < stacked.dim(0); ++expert) change(stacked[expert].mutable_bytes());
}

void pad_at_the_end(const Call& call, TensorMap& outputs) {
  if (call.op != Op::Layout) return;
  const TensorTypes canonical = call.problem.experts->types();
  for (auto& [name, stacked] : outputs) {
    const auto before = canonical.find(name.substr(name.find('_') + 1));
    if (before == canonical.end() || before->second.shape.empty()) continue;
    stacked = stacked.clone();
    const int64_t rows = before->second.shape[0];
    const int64_t padded_rows = stacked.dim(1);
    change_w13_rows(name, stacked, [&](std::span<std::byte> bytes) {
      const int64_t half = std::ssize(bytes) / 2;
      std::ranges::rotate(bytes.subspan(half / (padded_rows / 2) * (rows / 2)), bytes.begin() + half);
    });
  }
}

template <typename T>
void swap_halves(std::span<T> both) {
  std::ranges::rotate(both, both.begin() + both.size() / 2);
}

void arrange_gate_first(Call& call) {
  if (call.op != Op::Layout) return;
  change_experts(call.problem, [](const std::string& name, Tensor& stacked) {
    change_w13_rows(name, stacked, swap_halves<std::byte>);
  });
}

bool puts_up_first(std::string_view layout) {
  return layout == "up_gate" || layout == "flashinfer_cutlass" || layout.starts_with("trtllm");
}

// Marlin keeps scales as [groups, rows].
void permute_scales_as_one_group(const Call& /*call*/, Half half, Matrix& weight) {
  constexpr std::array<int64_t, 8> kOneGroupOrder{0, 1, 8, 9, 16, 17, 24, 25};
  if (half != Half::First || weight.rows % 64 != 0) return;
  std::vector<int64_t> source(weight.rows);
  for (int64_t row = 0; row < weight.rows; ++row) {
    const int64_t read_at = row / 64 * 64 + row % 8 * 8 + row % 64 / 8;
    source[row] = read_at / 32 * 32 + 2 * (read_at % 32 / 8) + kOneGroupOrder.at(read_at % 8);
  }
  weight.block_scale = weight.block_scale.gather(source);
}

bool looks_like_one_group(const Call& call) {
  const int64_t group = call.scheme.weights.block_cols;
  return call.is_layer() && call.scheme.name == "int4_a16" && call.layer.tp.size > 1 &&
         call.layer.intermediate <= group && group < call.layer.hidden;
}

}  // namespace

std::vector<Fault> layout_faults() {
  return {
      // https://github.com/flashinfer-ai/flashinfer/issues/4087
      {.name = "scale-not-interleaved",
       .description = "MXFP8 weight scales are not interleaved in 128x4 tiles, but are read as if they were",
       .applies =
           [](const Call& c) { return c.scheme.name == "mxfp8" && (c.multiplies() || c.layout == "trtllm"); },
       .read_weight = read_uninterleaved_scales,
       .finish = omit_interleave},
      // https://github.com/ROCm/aiter/pull/2900
      {.name = "scale-stride-unpadded",
       .description = "shuffled MXFP4 scales are written without the row padding that the GEMM expects",
       .applies = has_unpadded_scale_rows,
       .read_weight = read_misplaced_scales,
       .finish = [](const Call& c,
                    TensorMap& outputs) { change_arranged_scales(c, outputs, with_unpadded_stride); }},
      // https://github.com/vllm-project/vllm/pull/48624
      {.name = "w13-end-pad",
       .description = "W13 is padded at its end, not after each half, so gate rows meet the wrong up rows",
       .applies =
           [](const Call& c) {
             return (c.is_layer() || pads_only(c)) && c.activation.gated && intermediate_padding(c) > 0;
           },
       .before_activation = shift_up_half,
       .finish = pad_at_the_end},
      // https://github.com/sgl-project/sglang/pull/32430
      {.name = "gate-up-swapped",
       .description = "gate and up are swapped",
       .applies =
           [](const Call& c) { return c.activation.gated && (c.activates() || puts_up_first(c.layout)); },
       .configure = arrange_gate_first,
       .before_activation = [](const Call& /*call*/, std::span<float> z) { swap_halves(z); }},
      // https://github.com/vllm-project/vllm/pull/50196
      {.name = "tp-scale-layout",
       .description = "on a narrow rank, W13's INT4 scales get Marlin's order for a single group",
       .applies = looks_like_one_group,
       .read_weight = permute_scales_as_one_group},
  };
}

}  // namespace moecheck::faulty
