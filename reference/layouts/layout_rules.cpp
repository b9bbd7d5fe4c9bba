#include "reference/layouts/layout_rules.h"

#include "reference/core/error.h"
#include "reference/formats/matrix.h"
#include "reference/layouts/maps.h"

namespace moecheck::layouts {
namespace {

constexpr int64_t kTrtllmBlockBytes = 128;

ProjectionMaps projection_maps(const Quantization& quantization, int64_t rows, int64_t cols, bool halves) {
  const TensorTypes types = weight_types("w", quantization, rows, cols);
  ProjectionMaps maps{IndexMap(types.at("w").shape), {}, IndexMap({rows, 1}), halves};
  if (quantization.scaled() && !quantization.per_tensor()) {
    maps.scales.emplace(quantization.blocked() ? types.at("w_scale").shape : Shape{rows, 1});
  }
  return maps;
}

int64_t element_bytes(const ExpertMaps& maps) {
  return static_cast<int64_t>(byte_width(maps.quantization.element->storage));
}

template <typename Step>
void for_projections(ExpertMaps& maps, const Step& step) {
  step(maps.w13);
  step(maps.w2);
}

// Applies a map of rows to the codes, the scales and the bias.
template <typename Step>
void for_tensors(ProjectionMaps& projection, const Step& step) {
  step(projection.codes);
  if (projection.scales) step(*projection.scales);
  step(projection.bias);
}

void require_halves_of_whole_blocks(const ExpertMaps& maps) {
  const int64_t block = maps.quantization.block_rows;
  if (maps.w13.halves && block > 1 && maps.intermediate % block != 0) {
    refuse("a scale block of {} rows straddles gate and up when the intermediate size is {}; {} would work",
           block, maps.intermediate, round_up(maps.intermediate, block));
  }
}

void keep(ExpertMaps& /*maps*/) {}

void up_first(ExpertMaps& maps) {
  require_halves_of_whole_blocks(maps);
  if (maps.w13.halves) for_tensors(maps.w13, swap_halves);
}

void interleave(ExpertMaps& maps) {
  if (maps.w13.halves) for_tensors(maps.w13, interleave_halves);
}

void swizzle(ExpertMaps& maps) {
  for_projections(maps, [](ProjectionMaps& projection) { swizzle_scales(*projection.scales); });
}

void block_major(ExpertMaps& maps) {
  const int64_t block = kTrtllmBlockBytes / element_bytes(maps);
  for_projections(maps, [block](ProjectionMaps& projection) { block_major_k(projection.codes, block); });
}

void cutlass_microscaled(ExpertMaps& maps) {
  up_first(maps);
  swizzle(maps);
}

void trtllm_fused(ExpertMaps& maps) {
  up_first(maps);
  interleave(maps);
  for_projections(maps, [](ProjectionMaps& projection) {
    for_tensors(projection, [](IndexMap& map) { trtllm_shuffle_rows(map, 128); });
  });
}

void trtllm_bf16(ExpertMaps& maps) {
  trtllm_fused(maps);
  block_major(maps);
}

void trtllm_microscaled(ExpertMaps& maps) {
  trtllm_fused(maps);
  for_projections(maps, [](ProjectionMaps& projection) {
    // Upstream views the swizzled scales in their old shape, so the swizzle must not pad.
    const int64_t rows = projection.scales->rows();
    if (rows % 128 != 0)
      refuse("TRT-LLM's scales need a multiple of 128 rows, not {}; {} would work", rows,
             round_up(rows, 128));
  });
  swizzle(maps);
}

void trtllm_block_shuffled(ExpertMaps& maps) {
  up_first(maps);
  for_projections(maps, [](ProjectionMaps& projection) { trtllm_shuffle_rows(projection.codes, 64); });
  block_major(maps);
}

void aiter_plain(ExpertMaps& maps) {
  const int64_t run = 16 / element_bytes(maps);
  for_projections(maps, [run](ProjectionMaps& projection) { aiter_shuffle_weight(projection.codes, run); });
}

void aiter_w4a4(ExpertMaps& maps) {
  aiter_plain(maps);
  for_projections(maps, [&maps](ProjectionMaps& projection) {
    // Upstream shuffles all experts' scales as one matrix, and rows that it pads would belong to no expert.
    const int64_t rows = projection.scales->rows();
    if (maps.experts % 256 * rows % 256 != 0) {
      refuse(
          "AITER's MXFP4 scales need a multiple of 256 rows over all experts, not {} x {}; a multiple of 4 "
          "experts would work",
          maps.experts, rows);
    }
    aiter_shuffle_scales(*projection.scales, false, 0);
  });
}

template <bool GateUp>
void aiter_a16w4(ExpertMaps& maps) {
  for_projections(maps, [](ProjectionMaps& projection) {
    aiter_shuffle_weight_a16w4(projection.codes, GateUp && projection.halves);
    aiter_shuffle_scales(*projection.scales, GateUp && projection.halves, kE8m0One);
  });
}

void rocm_sglang(ExpertMaps& maps) {
  for_projections(maps, [](ProjectionMaps& projection) { sglang_rocm_pad(projection.codes); });
}

void rocm_vllm(ExpertMaps& maps) {
  const int64_t bytes = element_bytes(maps);
  for_projections(maps, [bytes](ProjectionMaps& projection) { vllm_rocm_pad(projection.codes, bytes); });
}

// Pads each half on its own, to the shape of `target`.
void pad_like(IndexMap& map, const IndexMap& target, bool halves) {
  const int64_t parts = halves ? 2 : 1;
  map.reshape({parts, map.rows() / parts, map.cols()})
      .pad(target.rows() / parts, target.cols())
      .reshape(target.shape());
}

void pad_like(ProjectionMaps& projection, const ProjectionMaps& target) {
  pad_like(projection.codes, target.codes, projection.halves);
  if (projection.scales) pad_like(*projection.scales, *target.scales, projection.halves);
  pad_like(projection.bias, target.bias, projection.halves);
}

template <int64_t HiddenMultiple, int64_t IntermediateMultiple>
void padded(ExpertMaps& maps) {
  require_halves_of_whole_blocks(maps);
  maps.hidden = round_up(maps.hidden, HiddenMultiple);
  maps.intermediate = round_up(maps.intermediate, IntermediateMultiple);
  const ExpertMaps target =
      canonical_maps(maps.quantization, maps.hidden, maps.intermediate, maps.w13.halves, maps.experts);
  pad_like(maps.w13, target.w13);
  pad_like(maps.w2, target.w2);
}

}  // namespace

ExpertMaps canonical_maps(const Quantization& quantization, int64_t hidden, int64_t intermediate, bool gated,
                          int64_t experts) {
  return {quantization,
          hidden,
          intermediate,
          experts,
          projection_maps(quantization, intermediate * (gated ? 2 : 1), hidden, gated),
          projection_maps(quantization, hidden, intermediate, false)};
}

const std::vector<NamedLayout>& named_layouts() {
  static const std::vector<NamedLayout> layouts{
      {"canonical", "row-major, gate rows first", {{"", 1, 1, keep}}, true},
      {"up_gate", "up rows first", {{"", 1, 1, up_first}}},
      {"interleaved",
       "gate and up rows alternate, as in gpt-oss checkpoints",
       {{"bf16,fp16,fp8_tensor,fp8_channel,mxfp8,mxfp4,mxfp4_a8,mxfp4_a16,nvfp4,int8,int4_a16", 1, 1,
         interleave}}},
      {"flashinfer_cutlass",
       "FlashInfer CUTLASS: up rows first, and MX and NVFP4 scales in 128x4 tiles",
       {{"bf16,fp16,fp8_tensor", 1, 1, up_first},
        {"fp8_block", 128, 128, up_first},
        {"mxfp8,mxfp4_a8", 32, 32, cutlass_microscaled},
        {"nvfp4", 16, 16, cutlass_microscaled}}},
      {"trtllm",
       "FlashInfer TRT-LLM, as SGLang and vLLM prepare each scheme for it",
       {{"bf16", 64, 128, trtllm_bf16},
        {"fp8_tensor", 32, 16, trtllm_fused},
        {"fp8_block", 128, 128, up_first},
        {"mxfp8,mxfp4_a8,mxfp4_a16", 128, 128, trtllm_microscaled},
        {"nvfp4", 128, 64, trtllm_microscaled}}},
      {"trtllm_block_major",
       "TRT-LLM block FP8 with shuffled weights in BlockMajorK",
       {{"fp8_block", 128, 128, trtllm_block_shuffled}}},
      {"aiter",
       "AITER's 16x16 shuffle, with e8m0_shuffle for MXFP4 scales",
       {{"bf16,fp16,fp8_tensor,fp8_channel,fp8_block,int8", 32, 32, aiter_plain},
        {"mxfp4", 64, 64, aiter_w4a4}}},
      {"aiter_a16w4",
       "AITER's a16w4 shuffle, with gate and up apart",
       {{"mxfp4_a8,mxfp4_a16", 128, 128, aiter_a16w4<false>}}},
      {"aiter_a8w4",
       "AITER's a16w4 shuffle, with gate and up alternating in 16 rows, as for MegaMoE",
       {{"mxfp4_a8,mxfp4_a16", 128, 128, aiter_a16w4<true>}}},
      {"rocm_sglang",
       "128 zeros after each row, as SGLang pads on ROCm",
       {{"fp8_tensor,fp8_channel,fp8_block", 1, 1, rocm_sglang}}},
      {"rocm_vllm",
       "256 zero bytes after rows of a multiple of 512 bytes, as vLLM pads on ROCm",
       {{"bf16,fp16", 1, 1, rocm_vllm}}},
      {"padded_128",
       "the intermediate size zero-padded to a multiple of 128",
       {{"", 1, 1, padded<1, 128>}},
       true},
      {"padded_256",
       "the hidden and intermediate sizes zero-padded to multiples of 256",
       {{"", 1, 1, padded<256, 256>}},
       true},
  };
  return layouts;
}

}  // namespace moecheck::layouts
