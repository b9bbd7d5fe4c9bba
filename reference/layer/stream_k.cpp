#include "reference/layer/stream_k.h"

#include <algorithm>

#include "reference/core/error.h"

namespace moecheck {
namespace {

class TileOrder {
 public:
  TileOrder(const StreamK& schedule, int64_t rows, const Matrix& weights)
      : schedule_(schedule),
        rows_(rows),
        columns_(ceil_div(weights.rows, schedule.n)),
        depth_(ceil_div(weights.cols, schedule.k)) {
    const int64_t tiles = rows_ * columns_;
    int64_t shared = tiles <= schedule.blocks ? tiles : tiles % schedule.blocks;
    if (shared < tiles && shared > 0 && shared <= schedule.short_wave) shared += schedule.blocks;
    first_shared_ = tiles - shared;
    share_ =
        round_up(std::max(ceil_div(shared * depth_, schedule.blocks), schedule.least), schedule.multiple);
  }

  int64_t columns() const { return columns_; }

  std::vector<int64_t> cuts(int64_t row, int64_t column) const {
    const int64_t band = row - row % schedule_.raster;
    const int64_t tile = band * columns_ + column * std::min(rows_ - band, schedule_.raster) + row - band;
    std::vector<int64_t> found;
    for (int64_t step = 1; tile >= first_shared_ && step < depth_; ++step) {
      if (((tile - first_shared_) * depth_ + step) % share_ == 0) found.push_back(step * schedule_.k);
    }
    return found;
  }

 private:
  const StreamK& schedule_;
  int64_t rows_;  // all three in tiles
  int64_t columns_;
  int64_t depth_;
  int64_t first_shared_ = 0;
  int64_t share_ = 1;  // K-tiles for each block
};

}  // namespace

void place_routes(const LayerSpec& spec, const Problem& problem, const Routing& routing,
                  std::vector<ExpertRoutes>& experts) {
  const std::vector<ExpertRoutes> all = plan_routes(spec, problem, routing, count_up(routing.ids.dim(0)));
  std::map<int64_t, int64_t> loads;
  for (const ExpertRoutes& routes : all) {
    if (!is_separate(spec, routes)) loads[routes.id] = routes.size();
  }
  const auto shared_loads = std::make_shared<const std::map<int64_t, int64_t>>(std::move(loads));
  for (ExpertRoutes& routes : experts) {
    const auto whole = std::ranges::find(all, routes.id, &ExpertRoutes::id);
    if (whole == all.end() || is_separate(spec, routes)) continue;
    routes.loads = shared_loads;
    for (int64_t i = 0; i < routes.size(); ++i) {
      const bool repeats = i > 0 && routes.tokens[i] == routes.tokens[i - 1];
      routes.places.push_back(repeats ? routes.places.back() + 1
                                      : std::ranges::lower_bound(whole->tokens, routes.tokens[i]) -
                                            whole->tokens.begin());
    }
  }
}

std::vector<CutTile> cut_tiles(const StreamK& schedule, const ExpertRoutes& routes, const Matrix& weights) {
  if (!routes.loads) return {};
  if (schedule.n % weights.block_rows != 0)
    refuse("stream_k has tiles of {} columns, which cut the weights' scale blocks of {}", schedule.n,
           weights.block_rows);
  int64_t rows = 0;
  int64_t rows_before = 0;
  for (const auto& [id, load] : *routes.loads) {
    if (id == routes.id) rows_before = rows;
    rows += ceil_div(load, schedule.m);
  }
  const TileOrder order(schedule, rows, weights);
  std::vector<CutTile> tiles;
  for (int64_t first = 0, end = 0; first < routes.size(); first = end) {
    const int64_t row = routes.places[first] / schedule.m;
    end = std::ranges::lower_bound(routes.places, (row + 1) * schedule.m) - routes.places.begin();
    for (int64_t column = 0; column < order.columns(); ++column) {
      std::vector<int64_t> cuts = order.cuts(rows_before + row, column);
      if (!cuts.empty())
        tiles.push_back({first, end, column * schedule.n, std::min((column + 1) * schedule.n, weights.rows),
                         std::move(cuts)});
    }
  }
  return tiles;
}

}  // namespace moecheck
