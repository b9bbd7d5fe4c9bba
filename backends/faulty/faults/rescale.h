// A block quantizer whose scales a fault chooses.
#pragma once

#include <functional>

#include "backends/faulty/fault.h"
#include "reference/quantize/group_quantizer.h"

namespace moecheck::faulty {

struct Group {
  int64_t row;
  int64_t first_column;
  float amax;
  float row_amax;
};

Matrix quantize_rescaled(const Operand& operand,
                         const std::function<GroupScale(const GroupQuantizer&, const Group&)>& choose);

}  // namespace moecheck::faulty
