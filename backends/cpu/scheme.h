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
};

struct Scheme {
  Type dtype = Type::Bf16;
  Storage weights;
  Storage activations;
};

// The scheme that the parameter `key` names, in the call's dtype.
Scheme read_scheme(const Call& call, const char* key = "scheme");

}  // namespace cpu_backend
