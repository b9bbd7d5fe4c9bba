// The ops of docs/ops.md and docs/expert-parallel.md, behind one call.
#pragma once

#include "reference/core/names.h"
#include "reference/core/type_checker.h"
#include "reference/layer/profile.h"
#include "reference/ops/problem.h"

namespace moecheck {

// Parses flat parameters, whose "op" is `moe_layer` by default. Sizes that they leave out are read from the
// tensors. Refuses a layer whose tensors do not fit.
Problem read_problem(const Params& params, const TensorMap& tensors);
// Reads a problem from the tensors' shapes alone, which are not checked.
Problem outline_problem(const Params& params, const TensorMap& tensors);
// Complete, "op" included.
Params to_params(const Problem& problem);

// The results that every backend must write. Refuses a part of a layer whose tensors are wrong.
TensorTypes output_types(const Problem& problem);
// The intermediates that a backend may write as well.
TensorTypes stage_types(const Problem& problem);

TensorMap run_op(const Problem& problem, const Profile& profile);

// Whether `profile` fixes every bit of the problem's result: no field that matters to it is open.
bool is_complete(const Profile& profile, const Problem& problem);

// The multiplications in the op's matrix products for each token, outside any expert.
double dense_products_per_token(const Problem& problem);
// Counts a token's products, including those of its experts if routes spread evenly over the ranks.
double products_per_token(const Problem& problem);

// Only the ops themselves use what follows.
TypeChecker checker_for(const Problem& problem);
const Tensor& matrix_input(const Problem& problem, std::string_view name);

// These give the width and the values of the activation of the input `z`. The values are rounded to `format`.
int64_t activated_width(const Problem& problem);
Tensor activated_rows(const Problem& problem, const Profile& profile, const Format& format);

// `a` and `b` of a `gemm` problem.
std::pair<Matrix, Matrix> gemm_operands(const Problem& problem);

}  // namespace moecheck
