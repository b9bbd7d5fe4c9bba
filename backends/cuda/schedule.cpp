#include "schedule.h"

#include <algorithm>

#include "errors.h"

namespace cuda_backend {
namespace {

enum class Tactic : uint8_t { Auto, FewTokens, ManyTokens, MmaSync };

Tactic read_tactic(const Call& call) {
  const std::string_view name = call.tactic();
  if (name == "few_tokens") return Tactic::FewTokens;
  if (name == "many_tokens") return Tactic::ManyTokens;
  if (name == "mma_sync") return Tactic::MmaSync;
  require(name.empty() || name == "auto", "there is no tactic " + std::string(name) + ", only " + kTactics);
  return Tactic::Auto;
}

int mean_expert_tokens(const Routes& routes) {
  return routes.groups.exist() ? routes.groups.expected
                               : ceil_div(routes.tokens * routes.top_k, routes.experts);
}

// The wide blocks pay once experts often have more tokens than a narrow one holds, and there is work for
// enough of them to draw the full bandwidth.
Path choose_path(const Queue& queue, const Routes& routes, const PackedMatrix& matrix) {
  if (!uses_wgmma(queue.gpu(), queue.call())) return Path::Portable;
  const Tactic tactic = read_tactic(queue.call());
  if (tactic != Tactic::Auto) return tactic == Tactic::FewTokens ? Path::FewTokens : Path::ManyTokens;
  const int64_t expert_tokens = mean_expert_tokens(routes);
  const BlockShape wide = block_shape(Path::ManyTokens, matrix.packed().code);
  const int64_t wide_jobs = ceil_div<int64_t>(expert_tokens, wide.tokens) * matrix.experts() *
                            ceil_div(matrix.used_tiles(), wide.tiles);
  const bool fills_device = 3 * wide_jobs >= queue.gpu().properties().multiProcessorCount;
  const int narrow_tokens = block_shape(Path::FewTokens, matrix.packed().code).tokens;
  return 4 * expert_tokens > int64_t{3} * narrow_tokens && fills_device ? Path::ManyTokens : Path::FewTokens;
}

// Pairs pay once an expert often needs two blocks. They double the unit, so a large one takes more tokens.
bool pairs_blocks(Path path, const Routes& routes, const PackedMatrix& matrix) {
  const BlockShape shape = block_shape(path, matrix.packed().code);
  const int tokens = mean_expert_tokens(routes);
  return can_pair(path, matrix.packed().code) &&
         tokens > (shape.tokens_on_m ? 6 * shape.tokens : shape.tokens - 32);
}

// Room for fewer tokens leaves more for weights on their way. An expert with more takes another batch.
int block_tokens(Path path, const Routes& routes, const PackedMatrix& matrix) {
  const BlockShape shape = block_shape(path, matrix.packed().code);
  if (path == Path::Portable) return shape.tokens;
  if (path == Path::FewTokens) return routes.tokens <= shape.tokens / 2 ? shape.tokens / 2 : shape.tokens;
  const int likely = std::clamp(2 * std::min(mean_expert_tokens(routes), shape.tokens), 64, shape.tokens);
  return round_up(likely, shape.unit);
}

}  // namespace

bool uses_wgmma(const Gpu& gpu, const Call& call) {
  const Tactic tactic = read_tactic(call);
  if (tactic == Tactic::Auto) return gpu.is_hopper();
  require(tactic == Tactic::MmaSync || gpu.is_hopper(),
          "tactic " + std::string(call.tactic()) + " needs sm_90");
  return tactic != Tactic::MmaSync;
}

bool is_tactic_free(const Call& call) { return read_tactic(call) == Tactic::Auto; }

void require_fit(const Routes& routes, const PackedMatrix& matrix) {
  require(std::max(routes.experts, matrix.experts()) <= SortRoutes::kMaxExperts, "more than 4096 experts");
  const int64_t count = int64_t{routes.tokens} * routes.slots;
  require(count < TokenOperand::kOne / routes.slots && count * matrix.packed().tiles < int64_t{1} << 30,
          "too many routes for one call");
}

GroupedGemm schedule_gemm(Queue& queue, const Routes& routes, const PackedMatrix& matrix, bool routes_ready) {
  GroupedGemm gemm{.schedule = {routes}, .path = choose_path(queue, routes, matrix)};
  const int count = routes.tokens * routes.slots;
  gemm.schedule.paired = pairs_blocks(gemm.path, routes, matrix);
  gemm.schedule.block_tokens = block_tokens(gemm.path, routes, matrix);
  const int batch_tokens = gemm.schedule.batch_tokens();
  // Each expert in use may leave one batch all but empty.
  gemm.schedule.max_batches =
      std::max(1, (count + std::min(matrix.experts(), count) * (batch_tokens - 1)) / batch_tokens);
  if (gemm.path == Path::FewTokens && count <= Schedule::kMaxUnsorted && !routes.groups.exist()) {
    gemm.schedule_ready = routes_ready;
    return gemm;
  }
  if (!routes.groups.exist()) gemm.schedule.sorted = queue.allocate<SortedRoute>(count);
  gemm.schedule.bands = queue.allocate<Band>(gemm.schedule.max_batches);
  auto* counts = queue.allocate<int32_t>(int64_t{SortRoutes::kMaxBlocks} * (routes.local_experts + 1));
  // Main memory is idle during the sort, and a guess at the first jobs is good while experts have one batch.
  constexpr uint32_t kBytesDuringSort = 6 << 20;
  if (!gemm.schedule.paired && mean_expert_tokens(routes) <= batch_tokens)
    gemm.likely_bytes = kBytesDuringSort;
  gemm.schedule.progress = queue.allocate<int32_t>(gemm.schedule.max_batches);
  gemm.taken_jobs = queue.allocate<int32_t>(SortRoutes::kJobCounters);
  queue.add(SortRoutes{gemm.schedule, gemm.taken_jobs, counts, routes_ready});
  return gemm;
}

}  // namespace cuda_backend
