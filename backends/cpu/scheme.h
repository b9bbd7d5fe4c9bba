#pragma once

#include "call.h"

namespace cpu_backend {

enum class Coverage : uint8_t { Unscaled, Tensor, Row, Block };

// How one side of a GEMM is stored.
struct Storage {
  Type element = Type::Bf16;
  Coverage coverage = Coverage::Unscaled;  // of one scale
  Type scale = Type::F32;
  int64_t block_rows = 1;
  int64_t block_columns = 0;
  bool global_per_row = false;  // NVFP4's second scale
};

struct Scheme {
  Type dtype = Type::Bf16;
  Storage weights;
  Storage activations;
};

Scheme read_scheme(const Call& call);
Scheme read_shared_scheme(const Call& call);

}  // namespace cpu_backend
