#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "reference/formats/convert.h"
#include "reference/layouts/maps.h"
#include "reference/layouts/routing_buffers.h"
#include "reference/layouts/weight_layout.h"
#include "reference/quantize/group_quantizer.h"
#include "reference/quantize/quantizer.h"
#include "reference/quantize/weight_preparation.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

int64_t draw(int64_t lowest, int64_t highest) {
  return *rc::gen::resize(100, rc::gen::inRange(lowest, highest + 1));
}

// Rows of very different sizes, with zeros, and with few enough bits to land on ties.
Tensor random_values(uint32_t seed, int64_t rows, int64_t cols, bool extremes) {
  std::mt19937 random(seed);
  std::vector<float> values(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i) {
    const int exponent =
        extremes ? static_cast<int>((seed + i / cols * 37) % 260) - 145 : -static_cast<int>(i / cols % 5);
    values[i] = std::ldexp(static_cast<float>(random() % 193) - 96, exponent);
    if (extremes && random() % 300 == 0)
      values[i] = seed % 2 == 0 ? std::numeric_limits<float>::infinity() : std::nanf("");
  }
  return f32_tensor({rows, cols}, values);
}

Quantization quantization_for(QuantizerFamily family, bool other_format) {
  constexpr std::array<std::string_view, 9> kSchemes{"fp8_tensor", "fp8_tensor", "fp8_channel",
                                                     "fp8_block",  "fp8_block",  "mxfp4",
                                                     "nvfp4",      "int8",       "int4_a16"};
  const bool fnuz = other_format && family <= QuantizerFamily::Fp8Block;
  const Scheme scheme = find_scheme(
      other_format && family == QuantizerFamily::Mx ? "mxfp8" : kSchemes[static_cast<size_t>(family)],
      {.fnuz = fnuz});
  return family == QuantizerFamily::Fp8Group ? scheme.activations : scheme.weights;
}

std::optional<float> static_scale_for(const QuantizerVariant& variant) {
  return variant.family == QuantizerFamily::Fp8Static ? std::optional(0.3F) : std::nullopt;
}

std::vector<float> scalar_round_trip(const Tensor& x, const GroupQuantizer& quantizer) {
  const Quantization& quantization = quantizer.quantization();
  const int64_t cols = x.dim(1);
  const auto group_of = [&](int64_t i) {
    return quantization.blocked()
               ? i / cols / quantization.block_rows * cols + i % cols / quantization.block_cols
               : i / cols;
  };
  std::vector<float> values = to_floats(x);
  std::vector<float> amax(values.size());
  for (int64_t i = 0; i < x.size(); ++i)
    amax[group_of(i)] = std::fmax(amax[group_of(i)], std::fabs(values[i]));
  for (int64_t i = 0; i < x.size(); ++i)
    values[i] = quantizer.round_trip(values[i], quantizer.scale_for(amax[group_of(i)]));
  return values;
}

RC_GTEST_PROP(Quantizers, FastPathEqualsTheScalarSteps, (uint32_t seed, bool other_format, bool extremes)) {
  const Tensor x = random_values(seed, draw(1, 3), draw(1, 150), extremes);
  for (const QuantizerVariant& variant : quantizer_variants()) {
    if (variant.family == QuantizerFamily::Int4) continue;
    const Quantization quantization = quantization_for(variant.family, other_format);
    const std::optional<float> scale = static_scale_for(variant);
    const std::vector<float> scalar = scalar_round_trip(
        x, GroupQuantizer(quantization, variant.name, scale, largest_magnitude(x.values<float>())));
    const std::vector<float> fast = to_floats(dequantize(quantize(x, quantization, variant.name, scale)));
    const auto same = [](float a, float b) {
      return (a == b && std::signbit(a) == std::signbit(b)) || (std::isnan(a) && std::isnan(b));
    };
    RC_LOG() << variant.name << '\n';
    RC_ASSERT(std::equal(fast.begin(), fast.end(), scalar.begin(), same));
  }
}

RC_GTEST_PROP(Quantizers, QuantizingAgainChangesNothing, (uint32_t seed, bool other_format)) {
  const Tensor x = random_values(seed, draw(1, 3), 32 * draw(1, 5), false);
  for (const QuantizerVariant& variant : quantizer_variants()) {
    // Not idempotent: INT4's range can move, truncation can lose a step to the rounding of the scale,
    // and the MX "nearest" scale doubles once the largest value has rounded up to 1.5 * 2^k.
    if (variant.family == QuantizerFamily::Int4 || variant.fields.rounding == Rounding::TowardZero ||
        variant.fields.pow2 == PowerOfTwo::Nearest) {
      continue;
    }
    const Quantization quantization = quantization_for(variant.family, other_format);
    const std::optional<float> scale = quantization.global_scale ? 0.0625F : static_scale_for(variant);
    const Matrix once = quantize(x, quantization, variant.name, scale);
    const Matrix twice = quantize(dequantize(once), quantization, variant.name, scale);
    RC_LOG() << variant.name << '\n';
    if (variant.fields.pow2 == PowerOfTwo::None && !quantization.global_scale) {
      RC_ASSERT(twice.codes == once.codes);  // an fp32 scale may move by an ulp
    } else {
      RC_ASSERT(to_floats(dequantize(twice)) == to_floats(dequantize(once)));
    }
  }
}

TEST(Quantizers, MxRulesStepUpAtTheirOwnSignificands) {
  const auto scale = [](std::string_view variant, float amax) {
    return GroupQuantizer(find_scheme("mxfp4").activations, variant).scale_for(amax).stored;
  };
  EXPECT_EQ(scale("floor", 7.99F), 1);
  EXPECT_EQ(std::pair(scale("ceil", 4), scale("ceil", 4.01F)), std::pair(1.0F, 2.0F));
  EXPECT_EQ(std::pair(scale("mx_nearest", 5.99F), scale("mx_nearest", 6)), std::pair(1.0F, 2.0F));
  EXPECT_EQ(std::pair(scale("rceil", 6), scale("rceil", 6.01F)), std::pair(1.0F, 2.0F));
  EXPECT_EQ(std::pair(scale("even", 6.99F), scale("even", 7)), std::pair(1.0F, 2.0F));
  EXPECT_EQ(scale("aiter_kernel", 0), std::ldexp(1.0F, 92 - 127));
}

TEST(Quantizers, FieldsSpellAVendorsOwnVariant) {
  const Quantization int8 = find_scheme("int8").activations;
  EXPECT_EQ(parse_quantizer("amax_floor=1e-10/apply=ratio/round=away", int8),
            parse_quantizer("vllm_triton", int8));
  const Tensor x = f32_tensor({1, 3}, std::vector{127.0F, 2.5F, -2.5F});
  EXPECT_EQ(to_integers(quantize(x, int8, "vllm_cuda").codes), (std::vector<int64_t>{127, 2, -2}));
  EXPECT_EQ(to_integers(quantize(x, int8, "vllm_cuda/round=away").codes), (std::vector<int64_t>{127, 3, -3}));
}

TEST(Quantizers, LegalListsStartWithTheDefaultAndLeaveOutTruncation) {
  for (const std::string& name : scheme_names()) {
    const Quantization activations = find_scheme(name).activations;
    const std::vector<std::string> legal = legal_quantizers(activations, false);
    EXPECT_EQ(legal.front(), default_activation_quantizer(activations, false));
    EXPECT_EQ(std::ranges::count(legal, "aiter_ref") + std::ranges::count(legal, "even_ties_away"), 0);
  }
}

TEST(Quantizers, RefuseWhatCannotWork) {
  const Tensor x = random_values(1, 2, 32, false);
  const Quantization mx = find_scheme("mxfp4").activations;
  const Quantization tensor = find_scheme("fp8_tensor").activations;
  EXPECT_REFUSED(quantize(x, mx, "vllm_group"), "these can: rceil");
  EXPECT_REFUSED(quantize(x, mx, "rcail"), "rceil");
  EXPECT_REFUSED(quantize(x, mx, "scale=divide"), "pow2");
  EXPECT_REFUSED(quantize(x, mx, "rceil/qmax=big"), "finite number");
  EXPECT_REFUSED(quantize(x, mx, "rceil", 1.0F), "static scale fits only");
  EXPECT_REFUSED(quantize(x, find_scheme("int4_a16").weights, "awq_zp/round=away"), "INT4 takes only");
  EXPECT_REFUSED(quantize(x, tensor, "static"), "needs a static scale");
  EXPECT_REFUSED(quantize(x, tensor, "static", 0.0F), "above 0");
}

TEST(Matrices, EverySchemeIsWrittenAndReadBackNearItsValues) {
  const Tensor x = random_values(2, 130, 160, false);
  for (const std::string& name : scheme_names()) {
    const Quantization weights = find_scheme(name).weights;
    const Matrix matrix = quantize(x, weights, default_weight_quantizer(weights));
    const TensorMap stored = write_weight(matrix, "w", weights);
    EXPECT_EQ(types_of(stored), weight_types("w", weights, 130, 160)) << name;
    const Tensor values = dequantize(read_matrix(stored, "w", weights, 160));
    EXPECT_EQ(values, dequantize(matrix)) << name;
    EXPECT_EQ(dequantize(slice_rows(matrix, 128, 130)), values.slice(128, 130)) << name;
    // No step of any format is above a third of the largest magnitude, 96.
    EXPECT_TRUE(std::ranges::equal(values.values<float>(), x.values<float>(), [](float a, float b) {
      return std::fabs(a - b) <= 16;
    })) << name;
    EXPECT_REFUSED(read_matrix(stored, "w", weights, 192), "must be");
  }
}

TEST(WeightPreparation, KeepsValuesWhereItCan) {
  const Quantization tensor = find_scheme("fp8_tensor").weights;
  Matrix w13 = quantize(f32_tensor({2, 2}, std::vector{448.0F, 3.0F, -16.0F, 0.0F}), tensor, "static", 1.0F);
  w13.row_scale = {1, 4};
  EXPECT_EQ(dequantize(to_fnuz(w13)), dequantize(w13));
  const Matrix merged = requantize_to_largest_scale(w13);
  EXPECT_EQ(merged.row_scale, (std::vector<float>{4, 4}));
  EXPECT_EQ(dequantize(merged), dequantize(w13));
}

Tensor random_bytes(std::mt19937& random, DType dtype, const Shape& shape) {
  Tensor tensor = Tensor::uninitialized(dtype, shape);
  std::byte* bytes = tensor.mutable_bytes().data();
  uint32_t noise = random();
  for (size_t i = tensor.bytes().size(); i > 0; --i) {
    noise = noise * 1664525 + 1013904223;
    bytes[i - 1] = static_cast<std::byte>(noise >> 24);
  }
  return tensor;
}

RC_GTEST_PROP(Layouts, EveryMapHasItsInverse, (uint32_t seed)) {
  using namespace layouts;
  struct Case {
    int64_t row_multiple;
    int64_t column_multiple;
    void (*extend)(IndexMap&);
  };
  std::mt19937 random(seed);
  for (const Case& entry : std::initializer_list<Case>{
           {2, 1, swap_halves},
           {2, 1, interleave_halves},
           {2, 1, deinterleave_halves},
           {1, 1, transpose},
           {1, 1, aiter_e8m0_shuffle},
           {1, 1, sglang_rocm_pad},
           {1, 64, [](IndexMap& map) { vllm_rocm_pad(map, 4); }},
           {16, 1, [](IndexMap& map) { trtllm_shuffle_rows(map, 64); }},
           {128, 1, [](IndexMap& map) { trtllm_shuffle_scales(map, 128); }},
           {1, 1, [](IndexMap& map) { swizzle_scales(map, 8); }},
           {1, 8, [](IndexMap& map) { block_major_k(map, 8); }},
           {16, 32, [](IndexMap& map) { aiter_shuffle_weight(map, 8); }},
           {32, 64, [](IndexMap& map) { aiter_shuffle_weight_a16w4(map, true); }},
           {32, 1, [](IndexMap& map) { aiter_shuffle_scales(map, true, kE8m0One); }}}) {
    const Shape shape{draw(0, 2), entry.row_multiple * draw(1, 3),
                      entry.column_multiple * draw(1, entry.column_multiple == 1 ? 11 : 2)};
    const Tensor x = random_bytes(random, seed % 2 == 0 ? DType::U8 : DType::BF16, shape);
    IndexMap map(shape);
    entry.extend(map);
    RC_ASSERT(map.invert(map.apply(x)) == x);
  }
}

Problem random_layer(const std::string& scheme_name, int64_t hidden, int64_t intermediate,
                     bool gated = true) {
  const Scheme scheme = find_scheme(scheme_name);
  const int64_t rows = intermediate * (gated ? 2 : 1);
  TensorTypes types = weight_types("w13", scheme.weights, rows, hidden);
  types.merge(weight_types("w2", scheme.weights, hidden, intermediate));
  types.insert({{"b13", {DType::F32, {rows}}}, {"b2", {DType::F32, {hidden}}}});
  std::mt19937 random(1);
  TensorMap tensors;
  for (auto [name, type] : types) {
    type.shape.insert(type.shape.begin(), 2);
    tensors[name] = random_bytes(random, type.dtype, type.shape);
  }
  return make_problem(LayerSpec{scheme, 2, 1, hidden, intermediate, {.gated = gated}}, tensors);
}

TEST(Layouts, EveryNamedLayoutIsRestoredInEveryScheme) {
  for (const WeightLayoutInfo& layout : weight_layouts()) {
    for (const std::string& scheme : layout.schemes) {
      for (const bool gated : {true, false}) {
        const Problem canonical = random_layer(scheme, 256, 128, gated);
        const Problem arranged = arrange_weights(canonical, layout.name);
        EXPECT_EQ(types_of(arranged.experts->expert(1)), arranged.experts->types())
            << layout.name << ' ' << scheme;
        EXPECT_TRUE(all_tensors(restore_weights(arranged, layout.name)) == all_tensors(canonical))
            << layout.name << ' ' << scheme;
      }
    }
  }
}

TEST(Layouts, PaddingComesAfterEachHalfAndBeforeAnotherLayout) {
  const Problem canonical = random_layer("mxfp4_a16", 96, 32);
  const Tensor bias = arrange_weights(canonical, "padded_128").experts->expert(0).at("b13");
  EXPECT_EQ(bias.slice(128, 160), canonical.experts->expert(0).at("b13").slice(32, 64));
  EXPECT_EQ(bias.slice(32, 128), Tensor(DType::F32, {96}));
  const Problem arranged = arrange_weights(canonical, "padded_256+trtllm");
  EXPECT_EQ(arranged.experts->types().at("w13").shape, (Shape{512, 128}));
  EXPECT_TRUE(all_tensors(restore_weights(arranged, "padded_256+trtllm")) == all_tensors(canonical));
}

TEST(Layouts, AFusedSharedExpertIsArrangedAsTheOthers) {
  Problem problem = random_layer("bf16", 32, 32);
  problem.weights["shared_w13"] = problem.experts->expert(0).at("w13");
  EXPECT_EQ(arrange_weights(problem, "aiter").weights, problem.weights);
  layer_spec(problem).shared_fused = true;
  const Problem arranged = arrange_weights(problem, "aiter");
  EXPECT_EQ(arranged.weights.at("shared_w13"), arranged.experts->expert(0).at("w13"));
}

TEST(Layouts, RefusalsSayWhatWouldWork) {
  EXPECT_REFUSED(arrange_weights(random_layer("nvfp4", 128, 96), "trtllm"), "128 would work");
  EXPECT_REFUSED(arrange_weights(random_layer("int8", 32, 32), "trtllm"), "it takes bf16");
  EXPECT_REFUSED(arrange_weights(random_layer("fp8_block", 128, 64), "up_gate"), "straddles");
  EXPECT_REFUSED(arrange_weights(random_layer("bf16", 32, 32), "aiter+padded_128"), "must come last");
  EXPECT_REFUSED(arrange_weights(random_layer("bf16", 32, 32), "aitr"), "aiter");
}

RC_GTEST_PROP(RoutingBuffers, EachHasItsInverse, ()) {
  const int64_t tokens = draw(0, 20);
  const int64_t top_k = draw(1, 4);
  const int64_t block = draw(1, 16);
  constexpr int64_t kExperts = 12;
  std::vector<int32_t> ids;
  std::vector<float> weights;
  for (int64_t route = 0; route < tokens * top_k; ++route) {
    ids.push_back(static_cast<int32_t>(route % top_k + 4 * draw(0, 2)));
    weights.push_back(static_cast<float>(route - 9) / 8);
  }
  const RouteTensors routes{Tensor::from_values(DType::I32, {tokens, top_k}, ids),
                            f32_tensor({tokens, top_k}, weights)};
  for (const RouteTensors& back :
       {unpack_topk(pack_topk(routes, TopkPacking::Masked)),
        aiter_unsort_routes(aiter_sort_routes(routes, kExperts, block, {}), tokens, top_k),
        remove_shared_expert(append_shared_expert(routes, kExperts, 4, 1), kExperts, 4),
        {unalign_routes(vllm_align_routes(routes.ids, kExperts, block, {}), tokens, top_k), routes.weights},
        {unalign_routes(sglang_align_routes(routes.ids, kExperts, block), tokens, top_k), routes.weights}}) {
    RC_ASSERT(back.ids == routes.ids && back.weights == routes.weights);
  }
}

TEST(RoutingBuffers, RefuseWhatKernelsCannotIndex) {
  const RouteTensors routes{Tensor::from_values<int32_t>(DType::I32, {1, 2}, {5, 5}),
                            Tensor(DType::F32, {1, 2})};
  EXPECT_REFUSED(aiter_sort_routes(routes, 8, 16, {}), "expert 5 twice");
  EXPECT_REFUSED(vllm_align_routes(routes.ids, 4, 16, {}), "from 0 to 3");
  EXPECT_REFUSED(append_shared_expert(routes, 8, 3, 0), "divides 8");
}

}  // namespace
}  // namespace moecheck
