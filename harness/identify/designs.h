// The probes' designs. Each isolates a few choices; those that take a profile are aimed with what it knows.
#pragma once

#include "harness/identify/probe.h"

namespace moecheck {

using Probes = std::vector<Probe>;

// designs.cpp

// h is ±2, which every quantizer keeps. Routes stand alone, add up, or cancel.
Probes sum_probes(const ProbeLayer& layer);
// Values of few bits, which often fall half way between two codes, as h or as x.
Probes tie_probes(const ProbeLayer& layer);
// Values far below their group's largest, or below the floors that quantizers put under their scales.
Probes floor_probes(const ProbeLayer& layer);
// Products that cancel, so that the GEMM's rounding errors are its result.
Probes gemm1_probes(const ProbeLayer& layer, const Profile& profile);
Probes gemm2_probes(const ProbeLayer& layer, const Profile& profile);
// `count` tokens on every slot, with weights that are used for nothing else.
Probe dense_probe(const ProbeLayer& layer, const Random& random, int64_t count);

struct GateAndUp {
  float gate = 0;
  float up = 0;
};
// GEMM1 gives these pairs exactly, over and over, and GEMM2 copies h to the output.
Probe pair_probe(const ProbeLayer& layer, ProbeKind kind, std::span<const GateAndUp> pairs, float act_scale);
// Copies h to the output.
WeightDraft transparent_w2(const ProbeLayer& layer);

// activation_designs.cpp

// Any g and u.
Probe activation_probe(const ProbeLayer& layer);
// h is close to where its code changes, so that each 16-bit rounding before that shows.
Probe aimed_activation_probe(const ProbeLayer& layer, const Profile& profile);
// Pairs at which the last bit of f(g) under a rival's act_math changes the code of h.
Probes activation_edge_probes(const ProbeLayer& layer, const Profile& profile,
                              std::span<const Profile> rivals);
// Every 16-bit g of ordinary size, in x after its first column. Only for activations that are not quantized.
Probes table_probes(const ProbeLayer& layer);

// edge_designs.cpp

// Scales and router weights on both sides of a value at which one ulp more changes an output.
Probes edge_probes(const ProbeLayer& layer, const Profile& profile);
// These probes put only the router weights on such an edge.
Probes sum_edge_probes(const ProbeLayer& layer, const Profile& profile, const Random& random);

// hard_designs.cpp

// Generated data of five kinds, and products or routes that cancel in a pattern that is drawn too.
enum class HardData : uint8_t { Dense, Steep, Means, Wide, Tiny, FirstCancels, SecondCancels, RoutesCancel };

struct HardDraw {
  Random random;
  int64_t tokens = 1;
  int64_t batch = 0;  // other tokens for the same weights
};

// Unless routes cancel, each token has one route, to expert 0.
Probe hard_probe(const ProbeLayer& layer, const Profile& profile, HardData kind, const HardDraw& draw);
// Sets a static scale of h by the first token.
void fit_act_scale(const ProbeLayer& layer, const Profile& profile, Probe& probe);

}  // namespace moecheck
