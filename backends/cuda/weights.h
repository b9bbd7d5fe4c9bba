// A call's weights, packed for the grouped GEMM.
#pragma once

#include <optional>
#include <vector>

#include "gpu.h"
#include "scheme.h"

namespace cuda_backend {

class PackedMatrix {
 public:
  // `sources` names the canonical tensors whose experts follow each other, and `bias` the first one's bias.
  // An `activated` matrix has rows enough for whole steps of the next GEMM.
  PackedMatrix(const Call& call, const Scheme& scheme, std::vector<std::string> sources, std::string bias,
               bool activated);

  // Allocates on the first call. Later ones move nothing.
  void pack(const Call& call, const Stream& stream);

  const Scheme& scheme() const { return scheme_; }
  const PackedWeights& packed() const { return packed_; }
  int experts() const { return experts_; }
  int used_tiles() const { return used_tiles_; }
  // Of a row of results: those with values, and all.
  int used_results() const { return gated_ ? rows_ / 2 : rows_; }
  int results() const { return results_; }

 private:
  void allocate(const Call& call);

  Scheme scheme_;
  std::vector<std::string> sources_;
  std::string bias_;
  bool gated_;
  int rows_;
  int columns_;
  int results_;
  int used_tiles_;
  int experts_ = 0;
  PackedWeights packed_;
  std::vector<DeviceMemory> memory_;
};

struct PackedExperts {
  PackedMatrix w13;
  PackedMatrix w2;
};

// Holds only shapes until pack() is called.
struct Weights {
  explicit Weights(const Call& call);
  void pack(const Call& call, const Stream& stream);

  std::optional<PackedExperts> routed;  // with a fused shared expert as the last
  std::optional<PackedExperts> shared;
  std::optional<PackedMatrix> latent_down;
  std::optional<PackedMatrix> latent_up;
  std::optional<PackedMatrix> b;  // of the op gemm
};

}  // namespace cuda_backend
