#include "cases/stand_ins.h"

#include <algorithm>

#include "cases/generate/recipe.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

std::string_view stand_in_for(std::string_view format) {
  constexpr auto kNamedOtherwise =
      std::to_array<std::pair<std::string_view, std::string_view>>({{"int4", "int4_a16"},
                                                                    {"int8_group", "int4_a16"},
                                                                    {"fp8_token", "fp8_channel"},
                                                                    {"nvfp4_token", "nvfp4"}});
  const auto* found = std::ranges::find(kNamedOtherwise, format, [](const auto& row) { return row.first; });
  return found == kNamedOtherwise.end() ? format : found->second;
}

bool stands_in(const CaseLine& line, const Scheme& scheme) {
  if (!line.model.empty() || line.op == Op::Layout || !has_scheme(line.op)) return false;
  const bool has_weights = line.op != Op::Quantize && line.op != Op::ActivationQuantize;
  if (has_weights && line.scheme.name == stand_in_for(weight_format_name(scheme))) return true;
  return line.scheme.name == stand_in_for(activation_format_name(scheme)) &&
         (!has_weights || (line.static_scales && scheme.activations.per_tensor()));
}

// Nothing if the scheme cannot have the line's options.
std::optional<CaseLine> in_scheme(CaseLine line, const Scheme& scheme) {
  const bool keeps_groups = line.scheme.group_size() != 0 && scheme.group_size() != 0;
  const bool is_shared_alike = line.shared_scheme == line.scheme.name;
  try {
    line.scheme = find_scheme(
        scheme.name, {line.scheme.dtype, line.scheme.fnuz, keeps_groups ? line.scheme.group_size() : 0});
    if (is_shared_alike) line.shared_scheme.clear();
    if (!scheme.activations.per_tensor()) line.static_scales = needs_static_scales(scheme);
    if (is_lattice(line.data) && lattice_obstacle(line)) line.data = Data::Dense;
    return round_up_sizes(line, {});
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

void add_cases_in(const Scheme& scheme, Suite& suite) {
  if (std::ranges::count(standard_scheme_names(), scheme.name) > 0) return;
  for (SuiteGroup& group : suite.groups) {
    for (const CaseLine& line : std::vector(group.cases)) {
      const std::optional<CaseLine> own = stands_in(line, scheme) ? in_scheme(line, scheme) : std::nullopt;
      if (own && std::ranges::count(group.cases, *own) == 0) group.cases.push_back(*own);
    }
  }
}

}  // namespace moecheck
