#pragma once

// The way back from kernel_form.h: the problem behind a call in a kernel's form, so that the reference can
// stand in for that kernel.

#include "reference/exchange/kernel_form.h"
#include "reference/formats/matrix.h"

namespace moecheck {

struct ReceivedCall {
  Problem problem;  // whose tokens are the real rows, if rows are grouped. Its tensors are not checked
  std::optional<Matrix> quantized_x;  // for LayerOptions; the problem's x holds what they stand for
  RowGrouping grouping;

  // The problem's results in the kernel's form.
  TensorMap reply(TensorMap results) const {
    if (grouping.axes.empty() && op_of(problem) != Op::ActivationQuantize) return results;
    return packed_tensors(problem, grouping, std::move(results), 1);
  }
};

// With CallPart::Shapes the tensors need no data. Every row then counts as real, and the inputs hold
// anything.
enum class CallPart : uint8_t { Shapes, Data };
ReceivedCall receive_call(Params params, TensorMap tensors, CallPart part = CallPart::Data);

}  // namespace moecheck
