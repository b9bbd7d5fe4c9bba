// A job is one batch of an expert's tokens times a run of its weight rows. One warp looks it up.
#pragma once

#include "kernels/gemm_config.cuh"
#include "kernels/launch.cuh"
#include "kernels/routes.cuh"

namespace cuda_backend {

// How a batch's tiles are dealt into jobs.
struct JobGrid {
  int job_tiles;  // a multiple of the block's
  int jobs_per_batch;
};

template <class Config>
struct alignas(16) Job {
  int32_t routes[Config::kTokens];
  float weights[Config::kTokens];
  float scales[Config::kRowScaled ? Config::kTokens : 4];
  int32_t tokens;  // 0: there is no more work
  int32_t expert;
  int32_t first_tile;
  int32_t end_tile;
  int32_t band;              // its place in the schedule's progress
  int32_t awaited_progress;  // 0: the tokens need not be waited for
  bool sole_reader;          // of these weights
};

// A job, spread over the registers of a warp.
template <class Config>
class JobFinder {
 public:
  __device__ __forceinline__ JobFinder(const GroupedGemm& args, const JobGrid& grid, int index)
      : args_(args), grid_(grid), lane_(threadIdx.x % kWarpSize) {
    if (index / grid.jobs_per_batch >= args.schedule.max_batches) return;
    if (Config::kPath == Path::FewTokens && args.schedule.bands == nullptr) {
      find_unsorted(index);
    } else {
      find_sorted(index);
    }
  }

  __device__ __forceinline__ bool found() const { return tokens_ > 0; }

  __device__ __forceinline__ void write(Job<Config>& job) const {
    const bool shared = expert_ == args_.schedule.routes.local_experts;
    const bool weighted = shared ? args_.weigh_shared : args_.weigh_routed;
    const TokenOperand& operand = args_.tokens;
#pragma unroll
    for (int i = 0; i < kLaneRoutes; ++i) {
      const int position = position_ + i * kWarpSize;
      if (position >= tokens_) continue;
      job.routes[position] = routes_[i].index;
      job.weights[position] = weighted ? routes_[i].weight : 1;
      if (Config::kRowScaled && args_.weights.row_scales != nullptr) {
        const int row = operand.row_of(routes_[i].index);
        job.scales[position] =
            operand.row_scales != nullptr ? __ldcg(operand.row_scales + row * operand.row_scale_pitch) : 1;
      }
    }
    if (lane_ != 0) return;
    job.tokens = tokens_;
    job.expert = expert_;
    job.first_tile = part_ * grid_.job_tiles;
    job.end_tile = min((part_ + 1) * grid_.job_tiles, args_.tiles);
    job.band = band_;
    job.awaited_progress = awaited_progress_;
    job.sole_reader = sole_reader_;
  }

 private:
  static constexpr int kLaneRoutes = ceil_div(Config::kTokens, kWarpSize);

  __device__ __forceinline__ void find_sorted(int index) {
    const Schedule& schedule = args_.schedule;
    const auto band =
        bit_cast<Band>(__ldcg(reinterpret_cast<const int4*>(schedule.bands) + index / grid_.jobs_per_batch));
    if (band.routes == 0) return;
    const bool paired = is_paired<Config>(args_);
    const int unit = Config::kPath == Path::FewTokens ? 8 : Config::kUnit << int{paired};
    const int units = ceil_div(band.routes, unit);
    const int batches = ceil_div(band.routes, schedule.batch_tokens());
    const int within = index - band.first_batch * grid_.jobs_per_batch;
    expert_ = band.expert;
    part_ = within / batches;
    sole_reader_ = batches == 1;
    // Batches are as equal as whole units allow. The rotation keeps a block from always getting the longest.
    const int batch = (within + part_ + expert_) % batches;
    int first = batch * units / batches * unit;
    int end = min((batch + 1) * units / batches * unit, band.routes);
    if (paired) {
      // Neither block may rest, so both take a lone token, and write the same bits.
      const int middle = (first + end + 1) / 2;
      if (blockIdx.x % 2 == 0) {
        end = middle;
      } else {
        first = min(middle, end - 1);
      }
    }
    tokens_ = end - first;
    position_ = lane_;
    const auto* sorted = reinterpret_cast<const int2*>(schedule.sorted);
#pragma unroll
    for (int i = 0; i < kLaneRoutes; ++i) {
      const int position = lane_ + i * kWarpSize;
      routes_[i] = {band.first_route + first + position, 1};
      if (position < tokens_ && sorted != nullptr)
        routes_[i] = bit_cast<SortedRoute>(__ldcg(sorted + routes_[i].index));
    }
    band_ = band.first_batch;
    const int whole_band = batches * args_.awaited_tiles << int{paired};
    if (whole_band > 0 && load_and_acquire(schedule.progress + band_) < whole_band)
      awaited_progress_ = whole_band;
  }

  // Each lane takes one route. The first route of each batch, whose size is a power of two, leads it.
  __device__ __forceinline__ void find_unsorted(int index) {
    static_assert(Schedule::kMaxUnsorted == kWarpSize);
    const Routes& routes = args_.schedule.routes;
    const int token = lane_ / routes.slots;
    int expert = -1;
    if (token < routes.tokens) {
      routes_[0] = {lane_, route_weight(routes, token, lane_ % routes.slots)};
      expert = routed_expert(routes, token, lane_ % routes.slots);
    }
    const unsigned earlier_lanes = (1U << lane_) - 1;
    const int rank = __popc(__match_any_sync(kAllLanes, expert) & earlier_lanes);
    const bool leads = expert >= 0 && (rank & (args_.schedule.block_tokens - 1)) == 0;
    const int batch = __popc(__ballot_sync(kAllLanes, leads) & earlier_lanes);
    const int leader = __ffs(__ballot_sync(kAllLanes, leads && batch == index / grid_.jobs_per_batch)) - 1;
    if (leader < 0) return;
    expert_ = __shfl_sync(kAllLanes, expert, leader);
    part_ = index % grid_.jobs_per_batch;
    const int position = rank - __shfl_sync(kAllLanes, rank, leader);
    const bool belongs = expert == expert_ && position >= 0 && position < args_.schedule.block_tokens;
    tokens_ = __popc(__ballot_sync(kAllLanes, belongs));
    position_ = belongs ? position : Config::kTokens;
  }

  const GroupedGemm& args_;
  const JobGrid& grid_;
  const int lane_;
  SortedRoute routes_[kLaneRoutes] = {};
  int position_ = 0;  // of routes_[0] in the batch
  int tokens_ = 0;
  int expert_ = 0;
  int part_ = 0;
  int band_ = 0;
  int awaited_progress_ = 0;
  bool sole_reader_ = true;
};

}  // namespace cuda_backend
