#include "reference/formats/scheme.h"

#include "reference/formats/convert.h"
#include "reference/quantize/quantizer.h"
#include "testing/errors.h"

namespace moecheck {
namespace {

using ::testing::ElementsAre;

TEST(Scheme, IsAnyPairOfFormatsAndSurvivesItsParams) {
  EXPECT_EQ(all_scheme_names().size(), 2 + 9 * 9);
  for (const std::string& name : all_scheme_names()) {
    const Scheme scheme = find_scheme(name);
    EXPECT_EQ(scheme_from_params(to_params(scheme)), scheme) << name;
    if (!scheme.weights.scaled()) continue;
    EXPECT_EQ(find_scheme(fmt::format("{}_{}", weight_format_name(scheme), activation_format_name(scheme))),
              scheme);
  }
  EXPECT_EQ(find_scheme("mxfp4_mxfp8").name, "mxfp4_a8");
  EXPECT_REFUSED(find_scheme("int4_a4"), "moecheck list schemes");
}

TEST(Scheme, TakesAGroupSizeOnEachSideThatHasOne) {
  const Scheme blocks = find_scheme("fp8_block", {.group_size = 32});
  EXPECT_THAT((std::array{blocks.weights.block_rows, blocks.weights.block_cols, blocks.activations.block_rows,
                          blocks.activations.block_cols}),
              ElementsAre(32, 32, 1, 32));
  const Scheme mixed = find_scheme("mxfp4_fp8_block", {.group_size = 64});
  EXPECT_THAT((std::array{mixed.weights.block_cols, mixed.activations.block_cols}), ElementsAre(32, 64));
  EXPECT_REFUSED(find_scheme("nvfp4_a16", {.group_size = 32}), "takes no group_size");
  EXPECT_REFUSED(find_scheme("int4_a8", {.group_size = 8}), "a multiple of 16");
}

// A backend of release 0.1.0 would take these for what it knows.
TEST(Scheme, IsAFeatureUnlessItIsStandard) {
  for (const std::string& name : standard_scheme_names())
    EXPECT_THAT(features_of(find_scheme(name)), ElementsAre());
  EXPECT_THAT(features_of(find_scheme("int4_a16", {.group_size = 32})), ElementsAre());
  EXPECT_THAT(features_of(find_scheme("fp8_block", {.group_size = 64})), ElementsAre("group_size"));
  EXPECT_THAT(features_of(find_scheme("int4_fp8_token")), ElementsAre("int4_a8"));
}

TEST(Scheme, Nvfp4PerTokenGivesEachRowTheWholeRange) {
  std::vector<float> values(48);
  values[0] = 2688;  // 448 * 6
  values[16] = -2688 * 0x1p-30F;
  const Quantization target = find_scheme("nvfp4_token").activations;
  const Matrix rows =
      quantize(f32_tensor({3, 16}, values), target, default_activation_quantizer(target, false));
  EXPECT_THAT(rows.row_scale, ElementsAre(1, 0x1p-30F, 0));
  EXPECT_EQ(to_floats(dequantize(rows)), values);
}

}  // namespace
}  // namespace moecheck
