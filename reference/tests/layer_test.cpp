#include "reference/layer/layer.h"

#include <gtest/gtest.h>
#include <mpfr.h>

#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "reference/core/parallel.h"
#include "reference/formats/convert.h"
#include "reference/layer/combine.h"
#include "reference/layer/named_profiles.h"
#include "reference/ops/ops.h"
#include "reference/ops/request.h"
#include "reference/quantize/quantizer.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

using Floats = std::vector<float>;

// One token and one expert, small enough to work out by hand: g = 128, so silu(g) = g, and u = -1.5.
TensorMap tiny_layer() {
  return {{"x", encode_all(kBf16, {1, 2}, Floats{1, 2})},
          {"w13", encode_all(kBf16, {1, 2, 2}, Floats{64, 32, 0.5F, -1})},
          {"w2", encode_all(kBf16, {1, 2, 1}, Floats{1, 0.25F})},
          {"topk_ids", Tensor::from_values(DType::I32, {1, 1}, std::vector<int32_t>{0})},
          {"topk_weights", f32_tensor({1, 1}, Floats{0.5F})}};
}

Floats tiny_out(const TensorMap& changes, Params params = {}, const Params& profile = {}) {
  TensorMap tensors = changes;
  tensors.merge(tiny_layer());
  if (!params.has("scheme")) params.set("scheme", "bf16");
  return to_floats(run_request(params, tensors, profile).at("out"));
}

TensorMap tiny_shared_expert() {
  return {{"shared_w13", encode_all(kBf16, {2, 2}, Floats{64, 0, 0, 0.25F})},
          {"shared_w2", encode_all(kBf16, {2, 1}, Floats{1, 2})}};
}

Tensor random_tensor(std::mt19937_64& random, const Format& format, const Shape& shape, float size) {
  Floats values(element_count(shape));
  for (float& value : values)
    value =
        size * std::ldexp(static_cast<float>(random() % 2001) / 1000 - 1, -static_cast<int>(random() % 3));
  return encode_all(format, shape, values);
}

Problem random_layer(const std::string& scheme_name, int64_t tokens) {
  constexpr int64_t kExperts = 3;
  constexpr int64_t kSize = 128;
  const Scheme scheme = find_scheme(scheme_name);
  std::mt19937_64 random(1);
  std::vector<int32_t> ids(tokens * 2);
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % (kExperts + 1)) - 1;
  TensorMap tensors{{"x", random_tensor(random, *scheme.dtype, {tokens, kSize}, 2)},
                    {"topk_ids", Tensor::from_values(DType::I32, {tokens, 2}, ids)},
                    {"topk_weights", random_tensor(random, kF32, {tokens, 2}, 1)},
                    {"b13", random_tensor(random, kF32, {kExperts, 2 * kSize}, 1)},
                    {"b2", random_tensor(random, kF32, {kExperts, kSize}, 1)}};
  // The experts share their matrices, and differ in their biases.
  const std::vector<int64_t> copies(kExperts, 0);
  for (const auto& [name, rows] : {std::pair("w13", 2 * kSize), std::pair("w2", kSize)}) {
    const Matrix matrix = quantize(random_tensor(random, *scheme.dtype, {rows, kSize}, 0.25F), scheme.weights,
                                   default_weight_quantizer(scheme.weights));
    for (const auto& [part, tensor] : write_weight(matrix, name, scheme.weights)) {
      Shape shape = tensor.shape();
      shape.insert(shape.begin(), 1);
      tensors[part] = tensor.reshaped(shape).gather(copies);
    }
  }
  return read_problem(to_params(scheme), tensors);
}

double relative_distance(const Tensor& a, const Tensor& b) {
  const Floats left = to_floats(a);
  const Floats right = to_floats(b);
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < left.size(); ++i) {
    difference += std::pow(left[i] - right[i], 2);
    norm += std::pow(right[i], 2);
  }
  return std::sqrt(difference / norm);
}

float sum_routes(const Params& profile, const Floats& values,
                 const std::vector<int64_t>& experts = {0, 1, 2}) {
  std::vector<Term> terms;
  terms.reserve(values.size());
  for (size_t i = 0; i < values.size(); ++i)
    terms.push_back({std::span(values).subspan(i, 1), 1, experts[i]});
  float out = 0;
  combine(profile_from_params(profile), kBf16, terms, nullptr, {&out, 1});
  return out;
}

TEST(Layer, AppliesTheRouterWeightWhereItIsTold) {
  EXPECT_EQ(tiny_out({}), (Floats{-96, -24}));
  EXPECT_EQ(tiny_out({}, {{"weight_on", "input"}}), (Floats{-48, -12}));
  EXPECT_EQ(tiny_out({}, {{"weight_on", "gemm1"}}), (Floats{-48, -12}));
  const TensorMap bias{{"b13", f32_tensor({1, 2}, Floats{0, 2.5F})}};
  EXPECT_EQ(tiny_out(bias, {{"weight_on", "input"}}), (Floats{112, 28}));
  EXPECT_EQ(tiny_out(bias, {{"weight_on", "gemm1"}}), (Floats{32, 8}));
  EXPECT_EQ(tiny_out({{"b2", f32_tensor({1, 2}, Floats{2, 4})}}), (Floats{-95, -22}));
}

TEST(Layer, SkipsRoutesWithoutAnExpertHere) {
  const Tensor nan = f32_tensor({1, 1}, Floats{std::numeric_limits<float>::quiet_NaN()});
  for (const int64_t id : {int64_t{-1}, int64_t{1}, int64_t{1} << 32}) {
    EXPECT_EQ(tiny_out({{"topk_ids", Tensor::from_values(DType::I64, {1, 1}, std::vector{id})},
                        {"topk_weights", nan}}),
              (Floats{0, 0}));
  }
  EXPECT_EQ(tiny_out({{"expert_map", Tensor::from_values(DType::I32, {2}, std::vector<int32_t>{-1, 0})}}),
            (Floats{0, 0}));
}

TEST(Layer, KeepsRepeatedRoutesApartWhenUnsummed) {
  const TensorMap twice{{"topk_ids", Tensor::from_values(DType::I32, {1, 3}, std::vector<int32_t>{0, -1, 0})},
                        {"topk_weights", f32_tensor({1, 3}, Floats{0.5F, 1, 0.25F})}};
  EXPECT_EQ(tiny_out(twice), (Floats{-144, -36}));
  EXPECT_EQ(tiny_out(twice, {{"unsummed", true}}), (Floats{-96, -24, 0, 0, -48, -12}));
}

TEST(Layer, AddsTheSharedExpertOnce) {
  TensorMap shared = tiny_shared_expert();
  EXPECT_EQ(tiny_out(shared), (Floats{-64, 40}));
  EXPECT_EQ(tiny_out(shared, {{"weight_on", "input"}}), (Floats{-16, 52}));
  EXPECT_EQ(tiny_out(shared, {{"shared_fused", true}, {"ep_size", 2}, {"ep_rank", 0}}), (Floats{-64, 40}));
  EXPECT_EQ(tiny_out(shared, {{"shared_fused", true}, {"ep_size", 2}, {"ep_rank", 1}}), (Floats{-96, -24}));
  shared["shared_gate"] = encode_all(kBf16, {1, 2}, Floats{2, -1});
  EXPECT_EQ(tiny_out(shared), (Floats{-80, 8}));
}

TEST(Layer, RefusesWhatDoesNotFit) {
  EXPECT_REFUSED(tiny_out({{"w2", encode_all(kBf16, {1, 2, 2}, Floats(4))}}),
                 "'w2' is BF16[2,2], but must be BF16[2,1]");
  EXPECT_REFUSED(tiny_out({{"b_13", f32_tensor({1, 2}, Floats(2))}}), "b_13");
  EXPECT_REFUSED(tiny_out({{"x_scale", f32_tensor({1}, Floats{1})}}), "x_scale");
  EXPECT_REFUSED(tiny_out({{"expert_map", Tensor::from_values(DType::I32, {1}, std::vector<int32_t>{1})}}),
                 "this rank has 1 experts");
  EXPECT_REFUSED(tiny_out({}, {{"wieght_on", "input"}}), "did you mean 'weight_on'");
  EXPECT_REFUSED(tiny_out({}, {{"stages", "act_q"}}), "unknown stage");
  EXPECT_REFUSED(tiny_out(tiny_shared_expert(), {{"unsummed", true}}), "no place for a shared expert");
}

TEST(Parts, RefuseWhatTheyWouldIgnore) {
  const Tensor row = encode_all(kBf16, {1, 2}, Floats{1, 2});
  EXPECT_REFUSED(
      run_request({{"op", "gemm"}, {"scheme", "bf16"}}, {{"a", row}, {"b", row}, {"bias", row}}, {}),
      "'bias'");
  EXPECT_REFUSED(run_request({{"op", "route"}, {"top_k", 2}}, {{"logits", row}}, {}), "routing.top_k");
}

TEST(Layer, GivesTheSameBitsForAnyThreadsChunksAndRows) {
  const std::vector<int64_t> rows{0, 1023, 1024, 1099};
  const int threads = thread_count();
  for (const char* scheme : {"bf16", "fp8_block", "fp8_tensor"}) {
    const Problem problem = random_layer(scheme, 1100);
    for (const char* name : {"exact", "vllm-triton-sm90"}) {
      const Profile profile = named_profile(name, problem).value();
      set_thread_count(3);
      const TensorMap whole = run_layer(problem, profile, {.stages = {"act"}});
      set_thread_count(1);
      const TensorMap some = run_layer(problem, profile, {.tokens = rows, .stages = {"act"}});
      EXPECT_TRUE(whole.at("out").gather(rows) == some.at("out")) << scheme << " " << name;
      EXPECT_TRUE(whole.at("act").gather(rows) == some.at("act")) << scheme << " " << name;
    }
  }
  set_thread_count(threads);
}

// Otherwise a declared order could excuse a bias that is scaled with the accumulator.
TEST(Layer, MeansTheSameInEveryEpilogueOrder) {
  const Problem problem = random_layer("int8", 6);
  const auto out = [&](const char* epilogue) {
    return run_layer(problem,
                     profile_from_params(
                         {{"unit", "int8"}, {"epilogue", epilogue}, {"round", ""}, {"act_quant", "default"}}))
        .at("out");
  };
  for (const char* epilogue :
       {"sa,sw,bias,w", "bias,w,sa,sw", "w,sa,sw", "sw,bias,sa", "w,bias,sa*sw", "w", "bias"}) {
    EXPECT_LT(relative_distance(out(epilogue), out("")), 1e-3) << epilogue;
  }
}

TEST(Combine, RoundsWhereTheProfileSays) {
  EXPECT_EQ(sum_routes({{"combine", "f32"}}, {1, 0x1p-9F, -1}), 0x1p-9F);
  EXPECT_EQ(sum_routes({{"combine", "by_slot"}}, {1, 0x1p-9F, -1}), 0);
  EXPECT_EQ(sum_routes({{"combine", "by_expert"}}, {1, 0x1p-9F, -1}, {0, 2, 1}), 0x1p-9F);
  EXPECT_EQ(sum_routes({{"combine", "f32_by_expert"}}, {1, 0x1p-30F, -1}, {0, 2, 1}), 0x1p-30F);
  EXPECT_EQ(sum_routes({{"combine", "f32"}}, {1, 0x1p-8F, 0x1p-80F}), 1);
  EXPECT_EQ(sum_routes({{"combine", "exact"}}, {1, 0x1p-8F, 0x1p-80F}), 1 + 0x1p-7F);
  EXPECT_EQ(sum_routes({{"combine", "exact"}}, {0x1p90F, 3, -0x1p90F}), 3);
}

TEST(Combine, SumsExactlyAsMpfrDoes) {
  std::mt19937_64 random(2);
  mpfr_t sum;
  mpfr_t rounded;
  mpfr_init2(sum, 600);
  for (const Format* format : {&kBf16, &kF32}) {
    mpfr_init2(rounded, format->mantissa_bits + 1);
    for (int trial = 0; trial < 20000; ++trial) {
      // Short significands far apart make ties that only a tiny term breaks.
      const auto draw = [&](int spread) {
        return std::ldexp(static_cast<float>(random() % 9) - 4, -static_cast<int>(random() % 8) * spread);
      };
      const Floats values{draw(8), draw(8), draw(1), draw(6), draw(12)};
      std::vector<Term> terms;
      mpfr_set_zero(sum, 1);
      for (const float& value : values) {
        terms.push_back({{&value, 1}, trial % 2 == 0 ? 1 : 1 + draw(3) / 8});
        mpfr_add_d(sum, sum, double{value} * terms.back().weight, MPFR_RNDN);
      }
      mpfr_set(rounded, sum, MPFR_RNDN);
      float out = 0;
      combine(Profile{}, *format, terms, nullptr, {&out, 1});
      ASSERT_EQ(std::bit_cast<uint32_t>(out), std::bit_cast<uint32_t>(mpfr_get_flt(rounded, MPFR_RNDN)))
          << trial;
    }
    mpfr_clear(rounded);
  }
  mpfr_clear(sum);
}

TEST(Profiles, EveryNamedOneRunsItsSchemesAndReadsBack) {
  for (const std::string& scheme : scheme_names()) {
    const Problem problem = random_layer(scheme, 4);
    const Tensor exact = run_layer(problem, {}).at("out");
    for (const NamedProfileInfo& info : named_profiles()) {
      const std::optional<Profile> profile = named_profile(info.name, problem);
      ASSERT_EQ(profile.has_value(), std::ranges::count(info.schemes, scheme) == 1)
          << info.name << " " << scheme;
      if (!profile) continue;
      EXPECT_TRUE(profile_from_params(to_params(*profile)) == *profile) << info.name << " " << scheme;
      EXPECT_LT(relative_distance(run_layer(problem, *profile).at("out"), exact), 0.25)
          << info.name << " " << scheme;
    }
    EXPECT_TRUE(named_profile("exact", problem) == Profile{});
  }
}

TEST(Profiles, AreCompleteOnlyWhereNothingIsUnconfirmed) {
  const Problem problem = random_layer("fp8_block", 1);
  for (const NamedProfileInfo& info : named_profiles()) {
    const std::optional<Profile> profile = named_profile(info.name, problem);
    if (profile) {
      EXPECT_EQ(is_complete(*profile, problem),
                info.name == "exact" || info.name.starts_with("vllm-triton-sm90"))
          << info.name;
    }
  }
  Profile profile;
  profile.gemm1_quant = {"fp8_block", ""};
  EXPECT_FALSE(is_complete(profile, problem));
}

TEST(Profiles, RefuseMistakes) {
  EXPECT_REFUSED(profile_from_params({{"rounds", "out"}}), "did you mean 'round'");
  EXPECT_REFUSED(profile_from_params({{"unit", "sm91"}}), "sm90");
  EXPECT_REFUSED(profile_from_params({{"epilogue", "sa,sa*sw"}}), "twice");
  EXPECT_REFUSED(profile_from_params({{"scaling", "blok"}}), "did you mean 'block'");
  EXPECT_REFUSED(profile_from_params({{"format", 2}}), "format 2");
  EXPECT_REFUSED(profile_from_params({{"route_quant", "bf16"}}), "route_quant");
}

}  // namespace
}  // namespace moecheck
