#include "cases/checkpoints/module_names.h"

#include <array>
#include <set>

#include "reference/core/error.h"

namespace moecheck {

std::string block_name(const Family& family, std::string_view block, int64_t layer) {
  return fmt::format("{}.{}.{}{}", family.layer_list, layer, block, block.empty() ? "" : ".");
}

std::string part_of_block(std::string_view block, std::string_view part) {
  constexpr std::string_view kBeside = "../";
  if (!part.starts_with(kBeside)) return fmt::format("{}{}", block, part);
  return fmt::format("{}{}", block.substr(0, block.rfind('.', block.size() - 2) + 1),
                     part.substr(kBeside.size()));
}

LinearNames linear_names(const Family& family, bool wrapped, const LinearPlace& place) {
  constexpr std::array<std::string_view, 3> kUsual{"gate_proj", "up_proj", "down_proj"};
  constexpr std::array<std::string_view, 3> kFused{"gate_up_proj", "gate_up_proj", "down_proj"};
  std::vector<std::string> prefixes = family.prefixes;
  if (wrapped) prefixes.insert(prefixes.end(), {"language_model.model.", "model.language_model."});

  const bool routed = place.expert.has_value();
  const std::string module = routed ? family.experts_module : family.shared_module;
  const std::string index = routed ? fmt::format(".{}", *place.expert) : "";
  const std::string_view own = (routed ? family.projections : family.shared_projections).at(place.projection);
  const std::string_view usual = kUsual.at(place.projection);
  const std::string stored = part_of_block(block_name(family, family.block, place.layer), module);
  const std::string loaded = part_of_block(block_name(family, family.loaded_block, place.layer),
                                           routed ? module : family.loaded_shared_module);

  LinearNames names{.routed = routed, .block = family.block};
  for (const std::string& prefix : prefixes) {
    for (const std::string& path : std::set{stored, loaded}) {
      const std::string parent = prefix + path;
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
