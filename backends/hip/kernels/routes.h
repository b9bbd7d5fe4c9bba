// The kernels that find each route's expert, group the routes into tiles, and sum their results.
#pragma once

#include "kernels/types.h"

namespace hip_backend {

// Routes of one expert: `count` of Schedule::sorted, from `first`.
struct TokenTile {
  int32_t expert;
  int32_t first;
  int32_t count;
};

// Without `sorted` and `tiles`, all routes go to expert 0 in their own order.
struct Schedule {
  int tile_size = 0;
  int most_tiles = 0;
  int32_t* sorted = nullptr;
  TokenTile* tiles = nullptr;  // those not in use have no routes

  ANYWHERE TokenTile tile(int index, int routes) const {
    if (tiles != nullptr) return tiles[index];
    return {0, index * tile_size, smaller(tile_size, routes - index * tile_size)};
  }
};

// Each route takes the next place of its expert. Threads race for them, and no result depends on who wins.
struct Tally {
  int experts = 0;
  int32_t* loads = nullptr;   // [experts]; they start from 0
  int32_t* places = nullptr;  // [routes]
};

// Fills routes.experts and routes.weights.
struct ResolveRoutes {
  Routes routes;
  Tally tally;
  const void* ids;
  bool wide_ids;
  int64_t ids_pitch;
  Rows weights;
  const int32_t* expert_map;
  int global_experts;
  const float* shared_gates;  // null: 1
  int ep_size;
  int ep_rank;
};

// Fills schedule.tiles, and `starts` with where each expert's routes begin.
struct PlanTiles {
  static constexpr int kThreads = 256;
  Tally tally;
  int32_t* starts;
  Schedule schedule;
};

// Fills schedule.sorted.
struct ScatterRoutes : PlanTiles {
  Routes routes;
};

// In fp32 and in slot order; then a separate shared expert's rows, if there are any.
struct Combine {
  Routes routes;
  Rows routed;
  Rows shared;
  bool unsummed;
  uint16_t* out;
};

void launch(const ResolveRoutes& kernel, hipStream_t stream);
void launch(const PlanTiles& kernel, hipStream_t stream);
void launch(const ScatterRoutes& kernel, hipStream_t stream);
void launch(const Combine& kernel, hipStream_t stream);

}  // namespace hip_backend
