#pragma once

// A token's way to its experts: which copy it goes to, and in what it travels.

#include "call.h"
#include "router.h"

namespace cpu_backend {

// Returns the choices with the ids of the experts' weights. A slot that names no routed expert has -1.
Choices physical_choices(const Call& call, Choices choices);
int64_t physical_experts(const Call& call);

bool travels_in_fp8(const Call& call);
// Whether the routed experts take the codes that arrive, and quantize no x themselves.
bool takes_sent_codes(const Call& call);

struct Fp8Rows {
  int64_t width = 0;
  std::vector<uint8_t> codes;
  std::vector<float> scales;

  int64_t groups() const;
};

// DeepEP's low-latency quantizer.
Fp8Rows send_in_fp8(const Rows& x);
// What the experts get.
Rows receive_fp8(const Call& call, const Fp8Rows& sent);

}  // namespace cpu_backend
