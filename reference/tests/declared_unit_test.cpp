#include <gtest/gtest.h>

#include <algorithm>

#include "reference/core/parallel.h"
#include "reference/gemm/plan.h"
#include "reference/gemm/unit_models.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

// The sum of these bf16 values.
float sum_on(std::string_view text, const std::vector<float>& values) {
  const std::vector<float> ones(values.size(), 1);
  return run_chain(find_unit(text), {&kBf16, values}, {&kBf16, ones}, 0);
}

TEST(DeclaredUnit, HasOneNameAndOneAddressHoweverItIsWritten) {
  const MatrixUnit& unit = find_unit("sm90/F=16");
  EXPECT_EQ(unit.name, "truncated/inputs=bf16+fp16/L=16/F=16/floor=-133");
  EXPECT_EQ(unit.evidence, UnitEvidence::Declared);
  EXPECT_EQ(unit.result_bits, 16);
  EXPECT_EQ(&find_unit(unit.name), &unit);
  EXPECT_EQ(&find_unit("Truncated/floor=-133/r=16/f=16/l=16/round=truncate/inputs=fp16+bfloat16"), &unit);
  EXPECT_EQ(find_unit("sm90/R=10/F=30/floor=none/align=down").name,
            "truncated/inputs=bf16+fp16/L=16/F=30/R=10/align=down");
}

TEST(DeclaredUnit, ThreadsGetTheSameUnit) {
  std::vector<const MatrixUnit*> found(400);
  parallel_for(std::ssize(found),
               [&](int64_t i) { found[i] = &find_unit("truncated/F=7/L=" + std::to_string(1 + i % 100)); });
  for (size_t i = 0; i < found.size(); ++i) {
    EXPECT_EQ(found[i], found[i % 100]);
    EXPECT_EQ(found[i]->step, 1 + i % 100);
  }
}

TEST(DeclaredUnit, TheTextOfEveryNamedUnitDeclaresItsArithmetic) {
  const auto arithmetic = [](const MatrixUnit& u) {
    return std::tuple(u.inputs, u.algorithm, u.step, u.aligned_bits, u.result_bits, u.exponent_floor,
                      u.scale_group, u.term_rounding, u.result_rounding);
  };
  for (const MatrixUnit& unit : matrix_units()) {
    EXPECT_TRUE(arithmetic(find_unit(unit_text(unit))) == arithmetic(unit)) << unit.name;
  }
}

TEST(DeclaredUnit, RoundsTermsAsDeclared) {
  // The last bit that a term keeps is 2^-4.
  const std::vector<float> values{1, 0x1.8p-4F, -0x1p-6F, 0x1p-5F};
  EXPECT_EQ(sum_on("truncated/L=4/F=4", values), 1 + 0x1p-4F);
  EXPECT_EQ(sum_on("truncated/L=4/F=4/align=down", values), 1);
  EXPECT_EQ(sum_on("truncated/L=4/F=4/align=even", values), 1 + 0x1p-3F);
  EXPECT_EQ(sum_on("truncated/L=4/F=4/floor=0", {0x1.8p-4F}), 0x1p-4F);
}

TEST(DeclaredUnit, RoundsTheResultAsDeclared) {
  EXPECT_EQ(sum_on("truncated/L=2/F=20/R=4", {-1, -0x1.8p-4F}), -1 - 0x1p-4F);
  EXPECT_EQ(sum_on("truncated/L=2/F=20/R=4/round=down", {-1, -0x1p-10F}), -1 - 0x1p-4F);
  EXPECT_EQ(sum_on("truncated/L=2/F=20/R=4/round=down", {1, 0x1.fp-5F}), 1);
  EXPECT_EQ(sum_on("truncated/L=2/F=20/R=4/round=even", {1, 0x1.8p-4F}), 1 + 0x1p-3F);
  EXPECT_EQ(sum_on("truncated/L=2/F=20/R=4/round=even", {1, 0x1p-5F}), 1);
}

TEST(DeclaredUnit, RoundsAfterEveryLProducts) {
  const std::vector<float> values{0x1p-5F, 0x1p-5F, 1};
  EXPECT_EQ(sum_on("truncated/L=2/F=4", values), 1 + 0x1p-4F);
  EXPECT_EQ(sum_on("truncated/L=3/F=4", values), 1);
}

TEST(DeclaredUnit, WithoutInputsItWidensOnlyWhatCannotStayFp8) {
  const auto seen = [](const Format& a, const Format& b) {
    const GemmPlan plan = make_plan({&a}, {&b}, {"truncated/L=32/F=13", 0, Scaling::None}, kBf16);
    return std::pair(plan.a.format, plan.b.format);
  };
  EXPECT_EQ(seen(kFp16, kFp16), std::pair(&kFp16, &kFp16));
  EXPECT_EQ(seen(kE4m3, kE5m2), std::pair(&kE4m3, &kE5m2));
  EXPECT_EQ(seen(kE4m3, kE2m1), std::pair(&kE4m3, &kE4m3));
  EXPECT_EQ(seen(kFp16, kE4m3), std::pair(&kFp16, &kFp16));
  EXPECT_EQ(seen(kBf16, kInt4), std::pair(&kBf16, &kBf16));
}

TEST(DeclaredUnit, BadTextIsRefusedWithItsCause) {
  EXPECT_REFUSED(find_unit(""), "unknown matrix unit ''");
  EXPECT_REFUSED(find_unit("trunkated/L=4"), "did you mean 'truncated'");
  EXPECT_REFUSED(find_unit("truncated"), "needs L");
  EXPECT_REFUSED(find_unit("truncated/L=32"), "needs F");
  EXPECT_REFUSED(find_unit("sm90/L=0"), "L must be a whole number from 1 to 128, not '0'");
  EXPECT_REFUSED(find_unit("sm90/F=13.5"), "not '13.5'");
  EXPECT_REFUSED(find_unit("sm90/R=24"), "from 1 to 23");
  EXPECT_REFUSED(find_unit("sm90/F=3/F=4"), "F is given twice");
  EXPECT_REFUSED(find_unit("sm90/16"), "field=value");
  EXPECT_REFUSED(find_unit("sm90/flor=-3"), "did you mean 'floor'");
  EXPECT_REFUSED(find_unit("sm90/round=up"), "known: truncate, down, even");
  EXPECT_REFUSED(find_unit("sm90/inputs=int8"), "not int8");
  EXPECT_REFUSED(find_unit("sm90/inputs="), "joined by +");
  EXPECT_REFUSED(find_unit("exact/L=4"), "exact has no fields");
  EXPECT_REFUSED(find_unit("cdna3/round=even"), "has no field round");
  EXPECT_REFUSED(find_unit("cdna2/L=6"), "power of two");
  EXPECT_REFUSED(find_unit("sm90_mma_fp8/L=6"), "multiple of 4");
  EXPECT_REFUSED(find_unit("sm100_fp4/L=24"), "divides L");
}

}  // namespace
}  // namespace moecheck
