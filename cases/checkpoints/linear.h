// One linear layer of a checkpoint, under whichever producer's names it is stored.
#pragma once

#include <optional>

#include "cases/checkpoints/linear_format.h"
#include "cases/checkpoints/weight_files.h"
#include "reference/formats/scheme.h"

namespace moecheck {

struct Linear {
  std::string module;
  std::string_view scheme;  // one that has these weights
  int64_t rows = 0;
  int64_t cols = 0;
  StoredTensor codes;
  std::optional<StoredTensor> scale;  // for each row or block
  // These two multiply, whatever the file stores.
  std::optional<float> tensor_scale;  // per tensor, or global
  std::optional<float> input_scale;
  // These three are INT4's.
  std::optional<Int4Producer> producer;
  SchemeOptions options;  // the group size, and the scales' dtype
  Tensor zero_points;     // absent if all are 8

  // In the types of docs/ops.md. Without a `scale`, read_scale() gives an absent tensor.
  Tensor read_codes() const;
  Tensor read_scale() const;
  Tensor read_zero_points() const { return zero_points; }
};

// Decides from the tensors under `module`, and reads only their scalars. Refuses tensors that no supported
// convention explains.
Linear find_linear(WeightFiles& files, const std::string& module, int64_t rows, int64_t cols);

}  // namespace moecheck
