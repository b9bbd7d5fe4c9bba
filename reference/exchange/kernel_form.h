#pragma once

// A problem as a kernel is called with it. Most are called as they are. Under expert parallelism, a kernel
// gets codes in place of x, or rows that are grouped by expert among padding. Verdicts, properties and files
// all keep the problem's own form, with a row for each token, and only the call is translated.

#include "reference/exchange/row_grouping.h"
#include "reference/ops/problem.h"

namespace moecheck {

inline constexpr const char* kExpertsOp = "experts";

// The parameter "op", which for a layer on grouped rows is kExpertsOp.
std::string kernel_op_name(Op op, const Packing& packing);
Params kernel_params(const Problem& problem);

// These read no data.
TensorTypes kernel_input_types(const Problem& problem);
TensorTypes kernel_output_types(const Problem& problem);

TensorMap kernel_inputs(const Problem& problem);
// Turns what a kernel wrote into tensors of output_types(), without whatever it was free to leave unwritten.
// Stages stay as they are.
TensorMap results_of_kernel(const Problem& problem, TensorMap written);

// The number of a row of the kernel's data that is no padding, counted through the leading axes.
int64_t first_real_row(const Problem& problem);
// Whether a kernel writes the `out` of a layer just as the problem has it.
bool writes_plain_out(const Problem& problem);
// The size of the inputs and outputs, without padding.
double bytes_of_call(const Problem& problem);

// Tensors with a row for each route, or for each of several, to those of a kernel. A per-tensor scale has
// none.
TensorMap packed_tensors(const Problem& problem, const RowGrouping& grouping, TensorMap plain,
                         int64_t routes_per_row);
// The reverse, to [rows, width]. `plain` has the types from which the tensors were packed.
TensorMap unpacked_tensors(const Problem& problem, const RowGrouping& grouping, TensorMap packed,
                           const TensorTypes& plain);
// The types of x_q and its scales, for so many rows.
TensorTypes quantized_x_types(const LayerSpec& spec, int64_t rows);

}  // namespace moecheck
