// The steps that the layer shares with the ops that are its parts.
#pragma once

#include "kernels/gemm.h"
#include "kernels/router.h"
#include "queue.h"
#include "weights.h"

namespace hip_backend {

// One route for each row, all to expert 0.
inline Routes plain_routes(int64_t rows) { return {.count = static_cast<int>(rows)}; }

// Writes the stages logits, topk_ids and topk_weights, if the call wants them.
ChooseExperts add_router(Queue& queue);

// The outputs of these names, either of which the call may not want.
PlainCodes find_plain_codes(const Call& call, const Scheme& scheme, int columns, const std::string& codes,
                            const std::string& scales);
// Room for the activations of a GEMM.
TokenMatrix take_tokens(Queue& queue, const Scheme& scheme, int64_t rows, int columns);
// `static_scale` names a tensor that the call may have.
void add_quantizer(Queue& queue, const Scheme& scheme, const std::string& static_scale,
                   const RowSource& source, const TokenMatrix& tokens, const PlainCodes& shown);
// Quantizes and pads, as far as that is needed.
TokenMatrix add_tokens(Queue& queue, const Scheme& scheme, const std::string& static_scale,
                       const RowSource& source, const PlainCodes& shown = {});

Schedule plain_schedule(const Queue& queue, int routes);
Schedule add_sort(Queue& queue, const Routes& routes, const Tally& tally);

// Without a router weight, an activation or any output yet.
Gemm make_gemm(const Queue& queue, const PackedMatrix& weights, const TokenMatrix& tokens,
               const Routes& routes, const Schedule& schedule);

}  // namespace hip_backend
