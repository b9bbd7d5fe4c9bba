#pragma once

#include "reference/gemm/simd/strip.h"

namespace moecheck::MOECHECK_SIMD {

// The strips of b that are worked on together.
inline constexpr int kPanelStrips = 4;
using Panel = std::array<Strip, kPanelStrips>;
inline constexpr int64_t kPanelRows = int64_t{kPanelStrips} * kLanes;

// Calls body(first row) for each panel of b. A task takes consecutive panels, so that it can prefetch the
// next.
template <typename Body>
inline void for_each_panel(const Matrix& b, const Body& body) {
  const int64_t panels = ceil_div(b.rows, kPanelRows);
  const int64_t tasks = std::min<int64_t>(panels, thread_count() == 1 ? 1 : 3 * thread_count());
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t panel = panels * task / tasks; panel < panels * (task + 1) / tasks; ++panel)
      body(panel * kPanelRows);
  });
}

// Passes over b take whole strips of a, as evenly as they can.
inline int64_t rows_in_pass(int64_t rows, int64_t most_rows) {
  const int64_t groups = ceil_div(rows, kLanes);
  return ceil_div(groups, ceil_div(groups, std::max<int64_t>(most_rows / kLanes, 1))) * kLanes;
}

// The outputs of one row of a against one panel.
struct alignas(64) RowSums {
  F64 wide[kPanelStrips][2];  // the piece so far, for kernels that sum in doubles
  F32 chain[kPanelStrips];    // the piece so far
  F32 part[kPanelStrips];     // the pieces so far. A kernel gives up on a lane by making this NaN
  F32 total[kPanelStrips];    // the parts so far
};

enum class Side : uint8_t { A, B };

// The vector form of a matrix unit.
class Kernel {
 public:
  explicit Kernel(const VectorJob& job) : job_(job) {}
  virtual ~Kernel() = default;

  virtual ColumnOrder column_order() const { return plain_order(); }
  // Adds what accumulate() needs to a strip that has just been read. `previous` is that of the last chunk.
  virtual void prepare(Side /*side*/, const Chunk& /*chunk*/, const Strip& /*previous*/,
                       Strip& /*strip*/) const {}
  // Carries on the piece of each row in `rows`, which are the first lanes of a. After a piece's last chunk,
  // its result is in `chain`.
  virtual void accumulate(const Chunk& chunk, const Strip& a, const Panel& b,
                          std::span<RowSums> rows) const = 0;

 protected:
  const VectorJob& job() const { return job_; }
  const MatrixUnit& unit() const { return *job_.plan.unit; }
  const OperandPlan& operand(Side side) const { return side == Side::A ? job_.plan.a : job_.plan.b; }

 private:
  const VectorJob& job_;
};

}  // namespace moecheck::MOECHECK_SIMD
