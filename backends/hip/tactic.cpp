#include "tactic.h"

#include "kernels/gemm.h"

namespace hip_backend {
namespace {

using NamedTactics = std::vector<std::pair<std::string, Tactic>>;

NamedTactics tactics_of(std::optional<Target> matrix_cores) {
  NamedTactics tactics;
  for (const auto& [prefix, target] :
       {std::pair("gfx942_", Target::Gfx942), std::pair("gfx950_", Target::Gfx950)}) {
    if (matrix_cores && target != *matrix_cores) continue;
    for (const auto& [name, tile_size] :
         {std::pair("auto", 0), std::pair("few_tokens", kFewTokens), std::pair("many_tokens", kManyTokens)})
      tactics.emplace_back(std::string(matrix_cores ? "" : prefix) + name, Tactic{target, tile_size});
  }
  return tactics;
}

}  // namespace

int Tactic::tile_size_for(int routes, int experts) const {
  if (tile_size != 0) return tile_size;
  // An expert whose load passes its tile has its weights read twice.
  return routes <= int64_t{experts} * (kFewTokens * 3 / 4) ? kFewTokens : kManyTokens;
}

std::string tactic_names() {
  std::string names;
  // Both targets have the same names.
  for (const auto& [name, tactic] :
       tactics_of(kHasMatrixCores ? std::optional(Target::Gfx942) : std::nullopt))
    names += (names.empty() ? "" : ",") + name;
  return names;
}

Tactic read_tactic(const Device& device, const Call& call) {
  const std::string wanted(call.tactic());
  for (const auto& [name, tactic] : tactics_of(device.matrix_cores())) {
    if (wanted.empty() || wanted == name) return tactic;
  }
  throw Unsupported("there is no tactic " + wanted);
}

}  // namespace hip_backend
