// The comparison, against a device that is the reference itself with differences planted in it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <map>
#include <sstream>

#include "confirm/command.h"
#include "confirm/functions.h"
#include "confirm/instructions.h"
#include "confirm/tiles.h"

namespace moecheck::confirm {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

// Blocks 0, 0x3F80 (from 1.0 on), 0x7F00, 0xBE80 and 0xFE00.
constexpr Effort kSlight{0x3F80, 2, 4};

const FunctionModel& model_of(Function function) {
  return *std::ranges::find(function_models(), function, &FunctionModel::function);
}
const InstructionModel& model_of(Instruction instruction) {
  return *std::ranges::find(instruction_models(), instruction, &InstructionModel::instruction);
}

struct FakeDevice final : Device {
  int sm = 90;
  std::map<std::pair<Function, uint32_t>, uint32_t> planted;  // outputs, by function and input
  std::map<Instruction, std::string> other_units;
  uint64_t checksum_error = 0;
  int fetches = 0;

  std::string name() const override { return "Fake"; }
  int capability() const override { return sm; }

  uint32_t output(const FunctionModel& model, uint32_t x, uint32_t y) const {
    if (const auto found = planted.find({model.function, x}); found != planted.end()) return found->second;
    return encode(*model.format, model.scalar(decode(*model.format, x), decode(*model.format, y)));
  }

  std::vector<uint32_t> evaluate(Function function, const std::vector<uint32_t>& x,
                                 const std::vector<uint32_t>& y) override {
    ++fetches;
    const FunctionModel& model = model_of(function);
    std::vector<uint32_t> outputs(x.size());
    for (size_t i = 0; i < x.size(); ++i) outputs[i] = output(model, x[i], y[i]);
    return outputs;
  }

  std::vector<uint64_t> checksums(Function function, const std::vector<uint32_t>& blocks) override {
    const FunctionModel& model = model_of(function);
    std::vector<uint64_t> sums(blocks.size(), checksum_error);
    for (size_t i = 0; i < blocks.size(); ++i) {
      for (uint32_t place = 0; place < kBlockSize; ++place) {
        sums[i] += checksum_term(place, output(model, blocks[i] * kBlockSize + place, 0));
      }
    }
    return sums;
  }

  std::vector<Tile> multiply(Instruction instruction, const std::vector<Tile>& tiles) override {
    const InstructionModel& model = model_of(instruction);
    const MatrixUnit& unit =
        find_unit(other_units.contains(instruction) ? other_units.at(instruction) : model.claim(sm));
    std::vector<Tile> results = tiles;
    for (Tile& tile : results) tile = multiply_tile(unit, *model.format, model.depth, tile);
    return results;
  }
};

TEST(Confirm, AnAmpereThatAgreesPassesAndNamesWhatItLacks) {
  FakeDevice device;
  device.sm = 86;
  std::ostringstream out;
  EXPECT_EQ(compare_all(device, kSlight, out), Exit::Agreed);
  EXPECT_THAT(out.str(), ContainsRegex("rcp.approx.ftz.f32 +agrees +327680 +0\n"));
  EXPECT_THAT(out.str(), ContainsRegex("mma.sync bf16 k16 +agrees +2048 +0  unit sm80\n"));
  EXPECT_THAT(out.str(), ContainsRegex("tanh.approx.bf16 +not run +needs sm_90"));
  EXPECT_THAT(out.str(), ContainsRegex("wgmma e4m3 k32 +not run +sm_86 does not have it"));
  EXPECT_THAT(out.str(), HasSubstr("19 agree, 0 differ, 9 not run"));
}

TEST(Confirm, OneWrongOutputFailsTheRunAndIsShown) {
  FakeDevice device;
  device.sm = 120;
  device.planted[{Function::Ex2F16, 0x3C00}] = 0x4001;
  std::ostringstream out;
  EXPECT_EQ(compare_all(device, kSlight, out), Exit::Differed);
  EXPECT_THAT(out.str(), ContainsRegex("ex2.approx.f16 +DIFFERS +65536 +1\n"));
  EXPECT_THAT(out.str(), HasSubstr("first at x = 0x3c00 (1): device 0x4001 (2.0019531), model 0x4000 (2)"));
  EXPECT_THAT(out.str(), ContainsRegex("tcgen05.mma +not run"));
}

TEST(Confirm, OnlyBlocksWhoseChecksumsDifferAreFetched) {
  FakeDevice device;
  device.planted[{Function::Rcp, 0x3F800000}] = 0x3F800001;
  device.planted[{Function::Rcp, 0xBE80FFFF}] = 0x7FC00000;
  const Tally tally = compare_function(device, model_of(Function::Rcp), kSlight).tally;
  EXPECT_EQ(tally.differing, 2);
  EXPECT_EQ(tally.first_difference,
            "x = 0x3f800000 (1): device 0x3f800001 (1.0000001), model 0x3f800000 (1)");
  EXPECT_EQ(device.fetches, 2);
}

TEST(Confirm, TheSignOfAZeroCountsButThePayloadOfANanDoesNot) {
  FakeDevice device;
  device.planted[{Function::Erff, 0x80000000}] = 0;
  device.planted[{Function::Tanhf, 0x7FC00000}] = 0xFFC00123;
  device.planted[{Function::Rsqrt, 0xBE800000}] = 0xFFC00123;
  EXPECT_GT(compare_function(device, model_of(Function::Erff), kSlight).tally.differing, 0);
  EXPECT_EQ(compare_function(device, model_of(Function::Tanhf), kSlight).tally.differing, 0);
  EXPECT_EQ(compare_function(device, model_of(Function::Rsqrt), kSlight).tally.differing, 0);
}

TEST(Confirm, AChecksumThatItsOwnOutputsContradictIsAnError) {
  FakeDevice device;
  device.checksum_error = 1;
  EXPECT_THROW(compare_function(device, model_of(Function::Tanh), kSlight), std::runtime_error);
}

TEST(Confirm, NamesTheUnitThatFitsWhenTheClaimedOneDoesNot) {
  FakeDevice device;
  device.other_units = {{Instruction::MmaE4m3, "sm89_fp8"}, {Instruction::MmaInt8, "int8_sat"}};
  const Finding finding = compare_instruction(device, model_of(Instruction::MmaE4m3), kSlight);
  EXPECT_THAT(finding.tally.first_difference,
              ContainsRegex("a = \\[.*\\], b = \\[.*\\], c = .*: device .*, model "));
  EXPECT_EQ(finding.note, "unit sm90_mma_fp8; these fit: sm89_fp8");
  EXPECT_EQ(compare_instruction(device, model_of(Instruction::MmaInt8), kSlight).note,
            "unit int8; these fit: int8_sat");
}

TEST(Confirm, EvenTheQuickOperandsShowAUnitThatIsOffByOneInAnyField) {
  for (const char* change :
       {"F=24", "F=26", "L=15", "R=22", "floor=-132", "floor=-134", "align=down", "round=even"}) {
    FakeDevice device;
    device.other_units[Instruction::WgmmaBf16] = std::string("sm90/") + change;
    const Finding finding = compare_instruction(device, model_of(Instruction::WgmmaBf16), kQuickEffort);
    EXPECT_GT(finding.tally.differing, 0) << change;
    EXPECT_EQ(finding.note, "unit sm90; no other unit fits") << change;
  }
}

struct Ran {
  Exit exit;
  std::string text;
};

// The machine has one device, number 1, which is too old for anything.
Ran run_with(const std::vector<std::string>& arguments) {
  const auto open = [](int index) {
    if (index != 1) throw std::runtime_error("no such device");
    auto device = std::make_unique<FakeDevice>();
    device->sm = 70;
    return device;
  };
  std::ostringstream text;
  const Exit exit = run_command(arguments, open, text, text);
  return {exit, text.str()};
}

TEST(Confirm, ARunThatComparesNothingIsNotASuccess) {
  EXPECT_EQ(run_with({}).exit, Exit::NoDevice);
  EXPECT_EQ(run_with({}).text, "moecheck confirm: no such device\n");
  const Ran old = run_with({"--device=1", "--threads", "1", "--quick"});
  EXPECT_EQ(old.exit, Exit::NoDevice);
  EXPECT_THAT(old.text, HasSubstr("0 agree, 0 differ, 28 not run"));
}

TEST(Confirm, ArgumentsAreReadBeforeTheDeviceIsOpened) {
  EXPECT_EQ(run_with({"--help"}).exit, Exit::Agreed);
  EXPECT_THAT(run_with({"--help"}).text, HasSubstr("--threads N"));
  for (const std::vector<std::string>& bad : std::vector<std::vector<std::string>>{
           {"--device"}, {"--device", "-1"}, {"--threads=0"}, {"--threads", "2x"}, {"--quick=1"}, {"sm90"}}) {
    EXPECT_EQ(run_with(bad).exit, Exit::BadArguments) << bad.front();
  }
  EXPECT_THAT(run_with({"--quik"}).text, HasSubstr("did you mean '--quick'"));
}

}  // namespace
}  // namespace moecheck::confirm
