#include "cases/checkpoints/module_names.h"

#include <array>
#include <set>

#include "reference/core/error.h"

namespace moecheck {

LinearNames linear_names(const Family& family, bool wrapped, const LinearPlace& place) {
  constexpr std::array<std::string_view, 3> kUsual{"gate_proj", "up_proj", "down_proj"};
  constexpr std::array<std::string_view, 3> kFused{"gate_up_proj", "gate_up_proj", "down_proj"};
  std::vector<std::string> prefixes = family.prefixes;
  if (wrapped) prefixes.insert(prefixes.end(), {"language_model.model.", "model.language_model."});

  const bool routed = place.expert.has_value();
  const std::string module = routed ? "experts" : family.shared_module;
  const std::string index = routed ? fmt::format(".{}", *place.expert) : "";
  const std::string_view own = (routed ? family.projections : family.shared_projections).at(place.projection);
  const std::string_view usual = kUsual.at(place.projection);
  const std::string stored = fmt::format("{}.{}", family.block, module);
  const std::string loaded =
      fmt::format("{}.{}", family.loaded_block, routed ? module : family.loaded_shared_module);

  LinearNames names{.routed = routed, .block = family.block};
  for (const std::string& prefix : prefixes) {
    for (const std::string& path : std::set{stored, loaded}) {
      const std::string parent = fmt::format("{}layers.{}.{}", prefix, place.layer, path);
      Spellings& with_own = path == stored ? names.stored : names.renamed;
      Spellings& with_usual = own == usual ? with_own : names.renamed;
      with_own.parents.push_back(parent);
      with_own.linears.push_back(fmt::format("{}{}.{}", parent, index, own));
      if (own != usual) with_usual.linears.push_back(fmt::format("{}{}.{}", parent, index, usual));
      with_usual.fused.push_back(fmt::format("{}.{}", parent, kFused.at(place.projection)));
    }
  }
  return names;
}

}  // namespace moecheck
