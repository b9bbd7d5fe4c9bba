#include "reference/gemm/matrix_unit.h"

#include <map>
#include <mutex>

#include "reference/gemm/declared_unit.h"

namespace moecheck {
namespace {

using enum UnitAlgorithm;
using enum UnitEvidence;

constexpr UnitInputs kAny{};
constexpr UnitInputs kHalves{&kBf16, &kFp16};
constexpr UnitInputs kFp8{&kE4m3, &kE5m2};
constexpr UnitInputs kFp8AndFp4{&kE4m3, &kE5m2, &kE2m1};
constexpr UnitInputs kFp8Fnuz{&kE4m3Fnuz, &kE5m2Fnuz};

// Published recordings: Khattak and Mikaitis, arXiv 2512.07004. Published model: MMA-Sim, arXiv 2511.10909,
// in its release 2.1.1 for CDNA3 and for e2m1 in the k32 forms, and otherwise at c785138. We differ from
// 2.1.1 in two cases: in cdna3_fp8 a NaN in c is never dropped, and in sm100_fp4 a group whose products
// cancel exactly takes no part in the alignment.
// After its algorithm, a row has the products in a step, F, R, the exponent floor and the scale group.
constexpr std::array<MatrixUnit, 19> kUnits{{
    {"exact", "none: the exact sum, rounded once", Definition, kAny, Exact},
    {"f32_fma", "any IEEE fp32 unit", Definition, kAny, Fma},
    {"f32_mul_add", "any IEEE fp32 unit", Definition, kAny, MulAdd},
    {"sm80", "Ampere and Ada mma.sync", PublishedRecordings, kHalves, Truncated, 8, 24, 23, -132},
    {"sm89_fp8", "Ada mma.sync k32", PublishedRecordings, kFp8, Truncated, 16, 13, 13, -132},
    {"sm90", "Hopper wgmma; Hopper and Blackwell mma.sync k16", Measured, kHalves, Truncated, 16, 25, 23,
     -133},
    {"sm90_k8", "Hopper mma.sync k8", Measured, kHalves, Truncated, 8, 25, 23, -133},
    {"sm90_wgmma_fp8", "Hopper wgmma k32", Measured, kFp8, Truncated, 32, 13, 13, -133},
    {"sm90_mma_fp8", "Hopper and B200 mma.sync k32", Measured, kFp8, WidenedLateAdd, 32, 25, 23, -133},
    {"sm90_widened_fp8", "Triton on Hopper without wgmma", Measured, kFp8, WidenedChained, 32, 25, 23, -133},
    {"sm100_fp8", "Blackwell tcgen05.mma; sm_120 mma.sync", PublishedModel, kFp8AndFp4, Truncated, 32, 25, 23,
     -133},
    {"sm100_mxfp8", "Blackwell block-scaled mxf8f6f4", PublishedModel, kFp8AndFp4, Truncated, 32, 25, 23,
     -133, 32},
    {"sm100_fp4",
     "Blackwell mxf4 and mxf4nvf4",
     PublishedModel,
     {&kE2m1},
     Grouped,
     64,
     35,
     23,
     kNoExponentFloor,
     16},
    {"cdna2", "MI200 MFMA f16 and bf16_1k", PublishedModel, kHalves, Pairwise, 4},
    {"cdna2_k2", "MI200 MFMA bf16 without _1k", PublishedModel, {&kBf16}, Pairwise, 2},
    {"cdna3", "MI300 MFMA with K of 8 or more", PublishedModel, kHalves, RoundDown, 8, 24},
    {"cdna3_fp8", "MI300 MFMA", PublishedModel, kFp8Fnuz, RoundDownEvenOdd, 16, 24},
    {"int8", "Hopper mma.sync and wgmma", Measured, {&kInt8}, Wrapping, 32},
    {"int8_sat", "Hopper mma.sync and wgmma with .satfinite", Measured, {&kInt8}, Saturating, 32},
}};

// Keeps one copy of each declared unit, so that references to it stay valid and compare equal.
const MatrixUnit& intern(const MatrixUnit& unit) {
  static std::mutex mutex;
  static std::map<std::string, MatrixUnit> units;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = units.try_emplace(unit_text(unit), unit);
  if (is_new) entry->second.name = entry->first;
  return entry->second;
}

}  // namespace

std::span<const MatrixUnit> matrix_units() { return kUnits; }

const MatrixUnit& find_unit(std::string_view text) {
  for (const MatrixUnit& unit : kUnits) {
    if (same_name(unit.name, text)) return unit;
  }
  return intern(parse_unit(text));
}

std::string describe_inputs(const MatrixUnit& unit) {
  if (unit.software()) return "any";
  std::vector<std::string> names;
  for (const Format* format : unit.inputs) {
    if (format != nullptr) names.emplace_back(format->name);
  }
  return join(names, ", ");
}

}  // namespace moecheck
