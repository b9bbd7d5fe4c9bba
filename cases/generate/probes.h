// Probes: layers with one to three non-zero weights in a row, in which one stage meets awkward values and the
// others have nothing to round. docs/cases.md describes each.
#pragma once

#include "cases/generate/recipe.h"

namespace moecheck {

// Why `line`, whose `data` is a probe, has no such data; nothing if it has.
std::optional<std::string> probe_obstacle(const CaseLine& line);
// The probe at its usual size, in the scheme and on the ranks of `like`, with none of its other options.
CaseLine standard_probe(const CaseLine& like, Data data);
std::shared_ptr<const LayerRecipe> probe_layer(const CaseLine& line);
// `token` is that token's own stream.
float probe_router_weight(const CaseLine& line, Random token, int64_t slot);

}  // namespace moecheck
