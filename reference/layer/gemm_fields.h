// The fields of a profile that describe one GEMM.
#pragma once

#include <array>

#include "reference/core/params.h"
#include "reference/gemm/gemm.h"

namespace moecheck {

inline constexpr auto kGemmKeys =
    std::to_array<std::string_view>({"unit", "interval", "scaling", "scale_dtype", "splits", "narrow_splits",
                                     "cuts", "interleave", "stream_k", "split_order"});

// Keys under `prefix` stand in place of the plain ones. False when there is no unit: the GEMM is then open,
// but a declared split still counts.
bool read_gemm(const Params& profile, std::string_view prefix, GemmArithmetic& gemm);
Params gemm_params(const GemmArithmetic& gemm, bool open);

// `gemm`, cut into parts as `other` is.
GemmArithmetic with_splits_of(const GemmArithmetic& gemm, GemmArithmetic other);

}  // namespace moecheck
