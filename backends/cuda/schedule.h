// Tactics, and the order in which a GEMM takes its routes.
#pragma once

#include "queue.h"
#include "weights.h"

namespace cuda_backend {

inline constexpr const char* kTactics = "auto,few_tokens,many_tokens,mma_sync";

bool uses_wgmma(const Gpu& gpu, const Call& call);

// Whether the call leaves the choice of kernels to the backend.
bool is_tactic_free(const Call& call);

// Refuses a matrix with so many routes that an index of the kernels would overflow.
void require_fit(const Routes& routes, const PackedMatrix& matrix);

// Chooses the path and sorts the routes. The result lacks weights, tokens and results. `routes_ready`: no
// kernel of this call writes them.
GroupedGemm schedule_gemm(Queue& queue, const Routes& routes, const PackedMatrix& matrix, bool routes_ready);

}  // namespace cuda_backend
