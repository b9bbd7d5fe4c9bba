// Faults in counts of rows and tiles.
#include "backends/faulty/faults/tables.h"

namespace moecheck::faulty {
namespace {

constexpr int64_t kMostTokensServed = 512;
constexpr int64_t kRowsOfCountedTile = 16;

void lose_routes(const TokenSum& sum) { std::ranges::fill(sum.routed(), Term{}); }

// The rows past the wrapped count are those of the last tokens.
void lose_uncounted_rows(const Call& call, const TokenSum& sum) {
  if (sum.token * call.layer.top_k >= static_cast<uint16_t>(call.tokens * call.layer.top_k)) lose_routes(sum);
}

void drop_ragged_tiles(const Call& /*call*/, std::span<const int64_t> /*tokens*/,
                       std::vector<ExpertRoutes>& plan) {
  for (ExpertRoutes& routes : plan) {
    const int64_t kept = std::max(routes.size() / kRowsOfCountedTile * kRowsOfCountedTile,
                                  std::min(routes.size(), kRowsOfCountedTile));
    routes.tokens.resize(kept);
    routes.slots.resize(kept);
    routes.weights.resize(kept);
  }
}

void weaken_last_token(const Call& call, const TokenSum& sum) {
  if (sum.token + 1 < call.tokens) return;
  for (Term& term : sum.slots) term.weight *= 0.8F;
}

}  // namespace

std::vector<Fault> size_faults() {
  return {
      {.name = "tokens-past-512",
       .description = "tokens past the first 512 get zeros",
       .applies = [](const Call& c) { return c.is_layer() && c.tokens > kMostTokensServed; },
       .sum =
           [](const Call& /*call*/, const TokenSum& sum) {
             if (sum.token >= kMostTokensServed) lose_routes(sum);
           },
       .culprit = Culprit::Dispatch},
      {.name = "row-count-16bit",
       .description = "the count of rows is narrowed to 16 bits",
       .applies = [](const Call& c) { return c.is_layer() && c.tokens * c.layer.top_k > UINT16_MAX; },
       .sum = lose_uncounted_rows,
       .culprit = Culprit::Dispatch},
      {.name = "tile-count-floor",
       .description = "an expert's count of row tiles is rounded down",
       .applies = [](const Call& c) { return c.is_layer(); },
       .dispatch = drop_ragged_tiles,
       .culprit = Culprit::Dispatch},
      {.name = "last-token-weakened",
       .description = "the last token's result is 0.8 times what it should be",
       .applies = [](const Call& c) { return c.is_layer(); },
       .sum = weaken_last_token,
       .culprit = Culprit::Dispatch},
  };
}

}  // namespace moecheck::faulty
