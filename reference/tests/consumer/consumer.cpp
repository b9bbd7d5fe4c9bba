#include <gtest/gtest.h>
#include <moecheck/reference.h>

#include <cfenv>
#include <vector>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace {

namespace ref = moecheck::reference;
using Floats = std::vector<float>;

ref::Tensor bf16(const std::vector<int64_t>& shape, const Floats& values) {
  return ref::from_floats(ref::DType::BF16, shape, values);
}

TEST(Library, RunsTheLayerWithItsStages) {
  const ref::Tensor x = bf16({1, 2}, {1, 2});
  const ref::Tensor w13 = bf16({1, 2, 2}, {64, 32, 0.5F, -1});  // g = 128, so silu(g) = g; u = -1.5
  const ref::Tensor w2 = bf16({1, 2, 1}, {1, 0.25F});
  const int32_t id = 0;
  const float weight = 0.5F;
  const ref::Inputs tensors{{"x", x},
                            {"w13", w13},
                            {"w2", w2},
                            {"topk_ids", {ref::DType::I32, {1, 1}, &id}},
                            {"topk_weights", {ref::DType::F32, {1, 1}, &weight}}};
  const ref::Outputs results =
      ref::moe_layer(tensors, {{"scheme", "bf16"}, {"stages", "gemm1"}}, {{"name", "vllm-triton-sm90"}});
  EXPECT_EQ(ref::to_floats(results.at("gemm1")), (Floats{128, -1.5F}));
  EXPECT_EQ(ref::to_floats(results.at("out")), (Floats{-96, -24}));
  EXPECT_THROW(ref::moe_layer(tensors, {{"scheme", "bf16"}, {"limmit", 7.0}}), ref::Error);
  EXPECT_THROW(ref::moe_layer(tensors, {{"scheme", "fp8_block"}}), ref::Error);
}

TEST(Library, Routes) {
  const ref::Tensor logits = bf16({1, 3}, {1, 0, 1});
  const ref::Outputs routing = ref::route(
      {{"logits", logits}}, {{"routing.top_k", 2}, {"routing.score", "none"}, {"routing.post", "softmax"}});
  EXPECT_EQ(ref::to_floats(routing.at("topk_weights")), (Floats{0.5F, 0.5F}));
}

TEST(Library, MultipliesWhatItQuantized) {
  const ref::Params scheme{{"scheme", "fp8_channel"}};
  const ref::Tensor x = bf16({1, 2}, {7, -3.5F});
  const ref::Outputs a = ref::quantize({{"x", x}}, scheme);
  const ref::View row_scale{ref::DType::F32, {1}, a.at("scale").bytes.data()};
  const ref::Outputs product = ref::gemm(
      {{"a", a.at("q")}, {"a_scale", a.at("scale")}, {"b", a.at("q")}, {"b_scale", row_scale}}, scheme);
  EXPECT_EQ(ref::to_floats(product.at("out")), Floats{61.25F});
}

TEST(Library, Activates) {
  const ref::Tensor z = bf16({1, 2}, {3, -3});
  EXPECT_EQ(
      ref::to_floats(ref::activation({{"z", z}}, {{"activation", "relu2"}, {"gated", false}}).at("out")),
      (Floats{9, 0}));
}

TEST(Library, RefusesFloatingPointModesThatWouldChangeItsBits) {
  for (const int rounding : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}) {
    std::fesetround(rounding);
    EXPECT_THROW(bf16({1}, {1}), ref::Error);
  }
  std::fesetround(FE_TONEAREST);
#ifdef __SSE__
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  EXPECT_THROW(bf16({1}, {1}), ref::Error);
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_OFF);
#endif
}

TEST(Library, ArrangesWeights) {
  const ref::Tensor w13 = bf16({1, 2, 2}, {1, 2, 3, 4});
  const ref::Tensor w2 = bf16({1, 2, 1}, {5, 6});
  const ref::Outputs arranged =
      ref::layout({{"w13", w13}, {"w2", w2}}, {{"scheme", "bf16"}, {"layout", "flashinfer_cutlass"}});
  EXPECT_EQ(ref::to_floats(arranged.at("out_w13")), (Floats{3, 4, 1, 2}));
}

}  // namespace
