// Where a failure comes from, as far as further calls could tell.
#pragma once

#include <cstdint>

#include "reports/stored_names.h"

namespace moecheck {

enum class Culprit : uint8_t {
  Unknown,
  Routing,
  Dispatch,
  // The stages that have a probe, in the layer's order.
  X,
  W13Codes,
  W13Scales,
  Gemm1,
  Activation,
  H,
  W2Codes,
  W2Scales,
  Gemm2,
  RouterWeight,
  Sum,
  // Runs of those, where `out` cannot tell them apart.
  GainBeforeActivation,
  GainAfterActivation,
  BeforeGemm2,
  FromGemm2,
  // No stage.
  EarlierCalls,
  Intermittent,
};
constexpr auto stored_names(Culprit /*any*/) {
  return name_list("unknown", "routing", "dispatch", "x", "w13-codes", "w13-scales", "gemm1", "activation",
                   "h", "w2-codes", "w2-scales", "gemm2", "router-weight", "sum", "gain-before-activation",
                   "gain-after-activation", "before-gemm2", "from-gemm2", "earlier-calls", "intermittent");
}

constexpr bool is_one_stage(Culprit culprit) {
  return culprit >= Culprit::Routing && culprit <= Culprit::Sum;
}

// Whether the same case fails in any worker, every time.
constexpr bool is_steady(Culprit culprit) { return culprit < Culprit::EarlierCalls; }

// Whether `named` is that stage, or a run of stages with it.
constexpr bool includes(Culprit named, Culprit stage) {
  const auto between = [=](Culprit first, Culprit last) { return first <= stage && stage <= last; };
  switch (named) {
    case Culprit::GainBeforeActivation:
      return stage == named || between(Culprit::X, Culprit::Gemm1);
    case Culprit::GainAfterActivation:
      return stage == named || between(Culprit::Activation, Culprit::Sum);
    case Culprit::BeforeGemm2:
      return stage == named || between(Culprit::X, Culprit::H);
    case Culprit::FromGemm2:
      return stage == named || between(Culprit::W2Codes, Culprit::Sum);
    default:
      return stage == named;
  }
}

}  // namespace moecheck
