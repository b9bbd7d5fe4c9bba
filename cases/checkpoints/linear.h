// One linear layer of a checkpoint, under whichever producer's names it is stored.
#pragma once

#include <functional>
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
  SchemeOptions options;    // the group size, and the dtype of integers' scales
  bool transposed = false;  // its matrices are stored as [cols, rows]
  // These two are for integers that are packed, or in groups.
  std::optional<Packer> packer;
  Tensor zero_points;  // absent if all are 8

  Quantization weights() const { return find_scheme(scheme, options).weights; }
  // These return tensors in the types of docs/ops.md. Without a `scale`, read_scale() gives an absent tensor.
  Tensor read_codes() const;
  Tensor read_scale() const;
  Tensor read_zero_points() const { return zero_points; }
};

// Where a linear's tensors are found.
struct LinearSource {
  std::string module;                                                      // for messages
  std::function<std::optional<StoredTensor>(std::string_view part)> find;  // as "weight" or "weight_scale"
  bool transposed = false;
};

// The tensors MODULE.PART.
LinearSource module_source(WeightFiles& files, const std::string& module);

// Decides from the tensors, and reads only their scalars. Refuses tensors that no supported convention
// explains. `declared` gives the size of FP8 blocks.
Linear find_linear(const LinearSource& source, int64_t rows, int64_t cols, const LinearFormat& declared);
// Returns nothing if the source has no such part.
std::optional<float> read_scalar(const LinearSource& source, std::string_view part, bool inverted = false);

}  // namespace moecheck
