#include "harness/verdicts/lattice/lattice.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "cases/generate/case_line.h"
#include "harness/tests/support/drawn_profile.h"
#include "harness/verdicts/bound/bounded.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"

namespace moecheck {
namespace {

Case make(const std::string& text) { return generate(parse_case_line(text)); }

Judgement judge(const Case& generated, const TensorMap& outputs, const Profile& declared = open_profile()) {
  return judge_lattice({generated, outputs, declared});
}

// The exact output, changed by `spoil`.
template <typename Spoil>
Judgement judge_spoiled(const Case& generated, const Spoil& spoil) {
  const Tensor out = run_op(generated.problem, {}).at("out");
  std::vector<float> values = to_floats(out);
  spoil(values);
  return judge(generated, {{"out", encode_all(float_format(out.dtype()), out.shape(), values)}});
}

void expect_legal_kernels_pass(const std::string& text, uint64_t& seed) {
  const Case generated = make(fmt::format("experts=8 hidden=128 tokens=4 seed={} {}", seed, text));
  for (int i = 0; i < 2; ++i) {
    const DrawnProfile drawn = draw_legal_profile(generated.problem, ++seed);
    const Judgement judgement = judge(generated, run_layer(generated.problem, drawn.profile), drawn.declared);
    // An extra quantization may leave too little that is certain, but must never be a failure.
    if (judgement.status() == Status::Skipped &&
        (drawn.declared.gemm1_quant || drawn.declared.route_quant ||
         !keeps_short_values(drawn.declared, activation_of(generated.problem))))
      continue;
    EXPECT_EQ(judgement.status(), Status::Pass)
        << generated.line << ", profile " << seed << ": " << judgement.outcome.message();
  }
}

TEST(Lattice, LegalKernelsPassEveryFamilyInEveryScheme) {
  uint64_t seed = 0;
  std::vector<std::string> schemes = scheme_names();
  schemes.insert(schemes.end(), {"fp8_block_fnuz dtype=fp16", "fp8_tensor scales=static split_scales=true",
                                 "int4_a16 zero_points=true group_size=32"});
  for (const std::string& scheme : schemes) {
    for (const char* family :
         {"lattice", "lattice_mirror", "lattice_codes", "lattice_range", "lattice_rounding"}) {
      expect_legal_kernels_pass(fmt::format("{} data={}", scheme, family), seed);
    }
  }
}

TEST(Lattice, LegalKernelsPassEveryOption) {
  uint64_t seed = 1000;
  for (const char* scheme : {"bf16", "fp8_block", "nvfp4"}) {
    for (const char* option :
         {"activation=gelu", "activation=relu2", "activation=identity", "activation=silu_step", "limit=10",
          "alpha=1.702 beta=1 limit=7", "expert_bias=true", "weight_on=input", "weight_on=gemm1",
          "unsummed=true load=no_expert", "shared=gated", "shared=fused ep=2 ep_rank=1", "nan_rows=1",
          "routing=renormalize top_k=4", "routing=kimi-k2 routing.scale=2.5 top_k=3"}) {
      expect_legal_kernels_pass(fmt::format("{} {} data=lattice", scheme, option), seed);
    }
  }
}

TEST(Lattice, ASumThatIsRoundedOnceIsCertain) {
  uint64_t seed = 2000;
  for (const char* options : {"bf16 top_k=1", "fp16 top_k=1", "int8 top_k=1", "bf16 top_k=2 load=no_expert"})
    expect_legal_kernels_pass(fmt::format("{} data=lattice_rounding", options), seed);

  const Case generated = make("bf16 top_k=4 hidden=128 tokens=8 data=lattice_rounding");
  Profile narrow;
  narrow.combine = Combine::BySlot;
  const TensorMap outputs = run_layer(generated.problem, narrow);
  EXPECT_NE(judge(generated, outputs).status(), Status::Fail);
  EXPECT_EQ(judge(generated, outputs, profile_from_params({{"combine", std::string("f32")}})).status(),
            Status::Fail);
}

TEST(Lattice, TheBoundJudgesWhatIsNotCertified) {
  const Case generated = make("bf16 top_k=3 hidden=128 tokens=7 data=lattice_rounding");
  const Profile open = open_profile();
  TensorMap outputs = run_layer(generated.problem, {});
  EXPECT_EQ(judge_lattice_first({generated, outputs, open}, judge_bounded).outcome.verdict(),
            Verdict::Lattice);

  const Tensor right = outputs.at("out");
  const Tensor nan = encode_all(kBf16, right.shape(), std::vector<float>(right.size(), NAN));
  const Tensor certified = judge(generated, {{"out", nan}}).mismatch.value().wrong;
  const std::span<const uint8_t> flags = certified.values<uint8_t>();
  const int64_t uncertified = std::ranges::find(flags, 0) - flags.begin();
  ASSERT_LT(uncertified, right.size());
  outputs.at("out").mutable_values<uint16_t>()[uncertified] = encode(kBf16, NAN);
  EXPECT_EQ(judge(generated, outputs).status(), Status::Pass);
  EXPECT_EQ(judge_lattice_first({generated, outputs, open}, judge_bounded).status(), Status::Fail);
}

TEST(Lattice, OneUlpInOneElementFails) {
  const Case generated = make("fp8_block data=lattice");
  int64_t at = 1000;
  const Judgement judgement = judge_spoiled(generated, [&](std::vector<float>& values) {
    while (values[at] == 0) ++at;
    values[at] += static_cast<float>(ulp(kBf16, values[at]));
  });
  ASSERT_EQ(judgement.status(), Status::Fail);
  const std::span<const uint8_t> wrong = judgement.mismatch->wrong.values<uint8_t>();
  EXPECT_EQ(std::ranges::count(wrong, 1), 1);
  EXPECT_EQ(wrong[at], 1);
  EXPECT_EQ(judgement.outcome.evidence().elements, 16 * 256);
  EXPECT_EQ(judgement.outcome.evidence().rows, 16);
}

TEST(Lattice, ZerosGainsAndNansFail) {
  for (const char* text : {"bf16", "mxfp4", "op=gemm fp8_block", "op=gemm int4_a16"}) {
    const Case generated = make(fmt::format("{} tokens=4 data=lattice", text));
    for (const float factor : {1.0F, 0.0F, -1.0F, 1.01F, std::numeric_limits<float>::quiet_NaN()}) {
      const Judgement judgement = judge_spoiled(generated, [&](std::vector<float>& values) {
        for (float& value : values) value *= factor;
      });
      EXPECT_EQ(judgement.status(), factor == 1 ? Status::Pass : Status::Fail) << text << " times " << factor;
    }
  }
}

TEST(Lattice, AnExpectedZeroMayBeOffOnlyByNoise) {
  const Case generated = make("fp8_block tokens=4 data=lattice");
  for (const float error : {0x1p-13F, 0x1p-8F}) {
    const Judgement judgement = judge_spoiled(
        generated, [&](std::vector<float>& values) { std::ranges::replace(values, 0.0F, error); });
    EXPECT_EQ(judgement.status(), error < 0x1p-10F ? Status::Pass : Status::Fail);
  }
}

TEST(Lattice, AMisplacedScaleOrADroppedOptionFails) {
  const auto status_of = [](const std::string& text, const auto& spoil) {
    const Case generated = make(text + " tokens=4 data=lattice");
    TensorMap tensors = all_tensors(generated.problem);
    Params params = to_params(generated.problem);
    spoil(params, tensors);
    return judge(generated, run_layer(read_problem(params, tensors), {})).status();
  };
  const auto shift_scales = [](Params&, TensorMap& tensors) {
    Tensor& scales = tensors.at("w2_scale");
    const std::span<std::byte> bytes = scales.mutable_bytes();
    std::ranges::rotate(bytes, bytes.begin() + static_cast<int64_t>(byte_width(scales.dtype())));
  };
  for (const std::string& scheme : scheme_names()) {
    if (find_scheme(scheme).weights.scaled()) {
      EXPECT_EQ(status_of(scheme, shift_scales), Status::Fail) << scheme;
    }
  }
  EXPECT_EQ(status_of("fp8_block limit=10", [](Params& params, TensorMap&) { params.erase("limit"); }),
            Status::Fail);
  for (const char* name : {"b13", "b2", "w13_zero", "shared_gate"}) {
    const auto drop = [&](Params&, TensorMap& tensors) { tensors.erase(name); };
    EXPECT_EQ(status_of("int4_a16 zero_points=true expert_bias=true shared=gated", drop), Status::Fail)
        << name;
  }
}

TEST(Lattice, CertificationComesFromTheDataNotTheRecipe) {
  for (const char* text : {"bf16", "fp8_tensor", "mxfp4", "op=gemm bf16", "op=gemm fp8_block"}) {
    Case dense = make(fmt::format("{} tokens=4", text));
    dense.lattice = true;
    EXPECT_EQ(judge(dense, run_op(dense.problem, {})).status(), Status::Skipped) << text;
  }
  // One value off the lattice takes its token out, and leaves the others in.
  Case generated = make("fp8_block tokens=4 data=lattice");
  generated.problem.inputs.at("x").mutable_values<uint16_t>()[5] = encode(kBf16, 1.1);
  const Judgement judgement = judge(generated, run_layer(generated.problem, {}));
  EXPECT_EQ(judgement.status(), Status::Pass);
  EXPECT_EQ(judgement.outcome.evidence().rows, 3);
}

TEST(Lattice, AnOutputOfZerosProvesNothing) {
  const Case generated = make("bf16 tokens=4 nan_rows=4 data=lattice");
  EXPECT_EQ(judge(generated, run_layer(generated.problem, {})).status(), Status::Skipped);
}

TEST(Lattice, ANarrowFormatCountsOnlyOnceDeclared) {
  const Case generated = make("bf16 tokens=8 top_k=1 data=lattice");
  Profile narrow;
  narrow.route_quant = {"mxfp8", "rceil"};
  const TensorMap outputs = run_layer(generated.problem, narrow);
  EXPECT_EQ(judge(generated, outputs).status(), Status::Fail);
  const Judgement declared = judge(generated, outputs, narrow);
  EXPECT_EQ(declared.status(), Status::Pass);
  EXPECT_LT(declared.outcome.evidence().elements, 8 * 256);
}

TEST(Lattice, OnlyTheSampledTokensAreCompared) {
  for (const char* scheme : {"bf16", "fp8_tensor"}) {
    const Case generated = make(fmt::format("{} tokens=4 data=lattice", scheme));
    const TensorMap outputs = run_layer(generated.problem, {});
    std::ranges::fill(outputs.at("out")[2].mutable_bytes(), std::byte{0});
    const Profile open = open_profile();
    const Judgement without = judge_lattice({generated, outputs, open, {}, std::vector<int64_t>{1, 3}});
    EXPECT_EQ(without.status(), Status::Pass);
    EXPECT_EQ(without.outcome.evidence().rows, 2);
    EXPECT_EQ(judge_lattice({generated, outputs, open, {}, std::vector<int64_t>{0, 2}}).status(),
              Status::Fail);
  }
}

}  // namespace
}  // namespace moecheck
