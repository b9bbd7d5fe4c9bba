// The six ops of docs/ops.md, behind one call.
#pragma once

#include "reference/core/names.h"
#include "reference/core/problem.h"
#include "reference/layer/profile.h"

namespace moecheck {

enum class Op : uint8_t { MoeLayer, Route, Quantize, Gemm, Activation, Layout };
inline constexpr EnumNames<Op, 6> kOpNames{
    "op", {"moe_layer", "route", "quantize", "gemm", "activation", "layout"}};

inline Op op_of(const Problem& problem) { return kOpNames.parse(problem.params.text("op", "moe_layer")); }

// The results that every backend must write. Refuses a problem whose tensors or parameters are wrong.
TensorTypes output_types(const Problem& problem);
// The intermediates that a backend may write as well.
TensorTypes stage_types(const Problem& problem);

TensorMap run_op(const Problem& problem, const Profile& profile);

// `a` and `b` of a `gemm` problem.
std::pair<Matrix, Matrix> gemm_operands(const Problem& problem);

}  // namespace moecheck
