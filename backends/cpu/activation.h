#pragma once

#include "call.h"

namespace cpu_backend {

class Activation {
 public:
  explicit Activation(const Call& call);

  // The shared expert's, which may have a limit of its own.
  Activation for_shared_expert(const Call& call) const;

  bool gated() const { return gated_; }
  // `up` is ignored unless gated.
  float operator()(float gate, float up) const;
  void apply(std::span<const float> gate, std::span<const float> up, std::span<float> h) const;

 private:
  enum class Kind : uint8_t { Silu, Gelu, GeluTanh, Relu, Relu2, Identity, SiluStep, Situ };
  float function(float gate) const;

  Kind kind_;
  bool gated_;
  float alpha_;
  float beta_;
  float limit_;
};

}  // namespace cpu_backend
