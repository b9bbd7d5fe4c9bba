// Which tiles of a grouped GEMM stream-K cuts, and where.
#pragma once

#include <vector>

#include "reference/gemm/gemm.h"
#include "reference/layer/routes.h"

namespace moecheck {

// A tile of one expert's product. Its rows count that expert's routes at hand.
struct CutTile {
  int64_t first_row;
  int64_t end_row;
  int64_t first_column;
  int64_t end_column;
  std::vector<int64_t> cuts;
};

// Sets `places` and `loads`, by the routing of the whole call. Routes are sorted by expert, token and slot.
void place_routes(const LayerSpec& spec, const Problem& problem, const Routing& routing,
                  std::vector<ExpertRoutes>& experts);

// Returns no tiles for routes that were not placed.
std::vector<CutTile> cut_tiles(const StreamK& schedule, const ExpertRoutes& routes, const Matrix& weights);

}  // namespace moecheck
