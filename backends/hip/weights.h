// The packed copy of a call's weights, which serves both targets and all tactics.
#pragma once

#include "device.h"
#include "kernels/packing.h"
#include "scheme.h"

namespace hip_backend {

// One matrix of every expert.
class PackedMatrix {
 public:
  // With `with_shared`, the tensors shared_NAME are one more expert.
  PackedMatrix(const Call& call, const Scheme& scheme, std::string name, bool gated,
               bool with_shared = false);

  // The first call allocates; later ones keep the addresses.
  void pack(const Call& call, hipStream_t stream);

  const Scheme& scheme() const { return scheme_; }
  const PackedWeights& packed() const { return packed_; }
  int experts() const { return own_experts_ + (with_shared_ ? 1 : 0); }

 private:
  std::string bias_name() const;
  void allocate(const Call& call);
  void pack_experts(const Call& call, const std::string& prefix, int first, int count,
                    hipStream_t stream) const;

  Scheme scheme_;
  std::string name_;
  bool with_shared_;
  int own_experts_;
  int columns_;
  PackedWeights packed_;
  std::vector<DeviceMemory> memory_;
};

// Knows the sizes at once, and holds no data until pack().
class Weights {
 public:
  explicit Weights(const Call& call);

  void pack(const Call& call, hipStream_t stream);
  bool has(const std::string& name) const { return matrices_.contains(name); }
  const PackedMatrix& operator[](const std::string& name) const { return matrices_.at(name); }

 private:
  std::map<std::string, PackedMatrix> matrices_;
};

}  // namespace hip_backend
