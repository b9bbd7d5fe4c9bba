// The compile-time shape of one grouped GEMM kernel.
#pragma once

#include "kernels/grouped_gemm.h"
#include "kernels/mma.cuh"
#include "kernels/widen.cuh"

namespace cuda_backend {

template <Path kPathValue, WeightCode kCodeValue, Dtype kDtypeValue>
struct GemmConfig {
  static constexpr Path kPath = kPathValue;
  static constexpr WeightCode kCode = kCodeValue;
  static constexpr Dtype kDtype = kDtypeValue;

  static constexpr bool kTokensOnM = block_shape(kPath, kCode).tokens_on_m;
  static constexpr int kWarpgroups = block_shape(kPath, kCode).warpgroups;
  static constexpr int kTiles = block_shape(kPath, kCode).tiles;
  static constexpr int kWarpgroupTiles = kTokensOnM ? kTiles : kTiles / kWarpgroups;
  static constexpr int kRows = kTiles * kTileRows;
  static constexpr int kUnit = block_shape(kPath, kCode).unit;
  static constexpr int kTokens = block_shape(kPath, kCode).tokens;
  static constexpr int kMultiplierThreads = kWarpgroups * kWarpgroupSize;

  static constexpr bool kBlockScaled = kCode == WeightCode::E4m3;
  static constexpr bool kRowScaled = kCode != WeightCode::Wide;

  static constexpr MmaInput kInput = kCode == WeightCode::E4m3   ? MmaInput::E4m3
                                     : kCode == WeightCode::Int8 ? MmaInput::Int8
                                     : kDtype == Dtype::Bf16     ? MmaInput::Bf16
                                                                 : MmaInput::Fp16;

  using Sum = MmaSum<kInput>;

  // A constant for all codes but one.
  __device__ __forceinline__ static int piece_bytes(const PackedWeights& weights) {
    return piece_code_bytes(kCode) +
           (kCode == WeightCode::Int4 ? weights.factor_words : most_factor_words(kCode, kDtype)) *
               kFactorWordBytes;
  }
};

template <class Config>
__device__ __forceinline__ bool is_paired(const GroupedGemm& args) {
  return can_pair(Config::kPath, Config::kCode) && args.schedule.paired;
}

// Calls visit(GemmConfig{}) with the configuration for these weights, one of kCodes.
template <Path kPath, WeightCode... kCodes, class Visit>
void visit_config(const PackedWeights& weights, Visit visit) {
  const auto visit_dtype = [&](auto bf16, auto fp16) {
    if (weights.code == bf16.kCode) weights.dtype == Dtype::Bf16 ? visit(bf16) : visit(fp16);
  };
  (visit_dtype(GemmConfig<kPath, kCodes, Dtype::Bf16>{}, GemmConfig<kPath, kCodes, Dtype::Fp16>{}), ...);
}

}  // namespace cuda_backend
