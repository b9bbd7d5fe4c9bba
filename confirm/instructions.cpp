#include "confirm/instructions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <cmath>

#include "confirm/tiles.h"
#include "reference/core/parallel.h"

namespace moecheck::confirm {
namespace {

std::string_view mma_k16(int sm) { return sm >= 90 ? "sm90" : sm >= 80 ? "sm80" : ""; }
std::string_view mma_k8(int sm) { return sm >= 90 ? "sm90_k8" : sm >= 80 ? "sm80" : ""; }
std::string_view mma_fp8(int sm) {
  return sm >= 120 ? "sm100_fp8" : sm >= 90 ? "sm90_mma_fp8" : sm == 89 ? "sm89_fp8" : "";
}
std::string_view mma_int8(int sm) { return sm >= 80 ? "int8" : ""; }
std::string_view mma_int8_sat(int sm) { return sm >= 80 ? "int8_sat" : ""; }
std::string_view wgmma_k16(int sm) { return sm == 90 ? "sm90" : ""; }
std::string_view wgmma_fp8(int sm) { return sm == 90 ? "sm90_wgmma_fp8" : ""; }
std::string_view wgmma_int8(int sm) { return sm == 90 ? "int8" : ""; }

constexpr auto kInstructionModels = std::to_array<InstructionModel>({
    {"mma.sync bf16 k16", Instruction::MmaBf16, &kBf16, 16, mma_k16},
    {"mma.sync fp16 k16", Instruction::MmaFp16, &kFp16, 16, mma_k16},
    {"mma.sync bf16 k8", Instruction::MmaBf16K8, &kBf16, 8, mma_k8},
    {"mma.sync fp16 k8", Instruction::MmaFp16K8, &kFp16, 8, mma_k8},
    {"mma.sync e4m3 k32", Instruction::MmaE4m3, &kE4m3, 32, mma_fp8},
    {"mma.sync e5m2 k32", Instruction::MmaE5m2, &kE5m2, 32, mma_fp8},
    {"mma.sync int8 k32", Instruction::MmaInt8, &kInt8, 32, mma_int8},
    {"mma.sync int8 satfinite", Instruction::MmaInt8Saturating, &kInt8, 32, mma_int8_sat},
    {"wgmma bf16 k16", Instruction::WgmmaBf16, &kBf16, 16, wgmma_k16},
    {"wgmma fp16 k16", Instruction::WgmmaFp16, &kFp16, 16, wgmma_k16},
    {"wgmma e4m3 k32", Instruction::WgmmaE4m3, &kE4m3, 32, wgmma_fp8},
    {"wgmma e5m2 k32", Instruction::WgmmaE5m2, &kE5m2, 32, wgmma_fp8},
    {"wgmma int8 k32", Instruction::WgmmaInt8, &kInt8, 32, wgmma_int8},
});

bool same_sum(const MatrixUnit& unit, uint32_t x, uint32_t y) {
  return x == y ||
         (!unit.integer() && std::isnan(std::bit_cast<float>(x)) && std::isnan(std::bit_cast<float>(y)));
}

std::string show_sum(const MatrixUnit& unit, uint32_t bits) {
  return unit.integer() ? std::to_string(static_cast<int32_t>(bits))
                        : fmt::format("0x{:08x} ({})", bits, std::bit_cast<float>(bits));
}

Tally compare_tile(const InstructionModel& model, const MatrixUnit& unit, const Tile& given,
                   const Tile& returned) {
  const Tile expected = multiply_tile(unit, *model.format, model.depth, given);
  Tally tally{int64_t{Tile::kRows} * Tile::kColumns};
  for (int m = 0; m < Tile::kRows; ++m) {
    for (int n = 0; n < Tile::kColumns; ++n) {
      if (same_sum(unit, returned.sums[m][n], expected.sums[m][n]) || tally.differing++ > 0) continue;
      const std::vector<float> a = row_values(*model.format, given.a[m], model.depth);
      const std::vector<float> b = row_values(*model.format, given.b[n], model.depth);
      tally.first_difference =
          fmt::format("a = [{}], b = [{}], c = {}: device {}, model {}", fmt::join(a, " "), fmt::join(b, " "),
                      show_sum(unit, given.sums[m][n]), show_sum(unit, returned.sums[m][n]),
                      show_sum(unit, expected.sums[m][n]));
    }
  }
  return tally;
}

}  // namespace

std::span<const InstructionModel> instruction_models() { return kInstructionModels; }

Finding compare_instruction(Device& device, const InstructionModel& model, const Effort& effort) {
  Finding finding{std::string(model.name)};
  const std::string_view claimed = model.claim(device.capability());
  if (claimed.empty())
    return {finding.subject, {}, fmt::format("sm_{} does not have it", device.capability())};

  std::vector<Tile> given(effort.tiles);
  parallel_for(effort.tiles, [&](int64_t i) { given[i] = hard_tile(*model.format, i); });
  const std::vector<Tile> returned = device.multiply(model.instruction, given);
  const auto compare = [&](const MatrixUnit& unit, int64_t tiles) {
    return sum_over(tiles, [&](int64_t i) { return compare_tile(model, unit, given[i], returned[i]); });
  };
  finding.tally = compare(find_unit(claimed), effort.tiles);
  finding.note = fmt::format("unit {}", claimed);
  if (finding.tally.differing == 0) return finding;

  std::vector<std::string> fitting;
  for (const MatrixUnit& unit : matrix_units()) {
    if (!unit.takes(*model.format) || unit.integer() != (model.format == &kInt8)) continue;
    // A few tiles rule out most units.
    const int64_t few = std::min<int64_t>(effort.tiles, 8);
    if (compare(unit, few).differing == 0 && compare(unit, effort.tiles).differing == 0)
      fitting.emplace_back(unit.name);
  }
  finding.note += fitting.empty() ? "; no other unit fits" : "; these fit: " + join(fitting, ", ");
  return finding;
}

}  // namespace moecheck::confirm
