#include "reference/layouts/weight_layout.h"

#include <algorithm>
#include <map>

#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/layouts/layout_rules.h"

namespace moecheck {
namespace {

using layouts::ExpertMaps;
using layouts::LayoutRule;
using layouts::NamedLayout;

std::vector<std::string> schemes_of(const LayoutRule& rule) {
  return rule.schemes.empty() ? scheme_names() : split_list(rule.schemes);
}

std::vector<std::string> schemes_of(const NamedLayout& layout) {
  std::vector<std::string> schemes;
  for (const LayoutRule& rule : layout.rules)
    std::ranges::move(schemes_of(rule), std::back_inserter(schemes));
  return schemes;
}

const LayoutRule& find_rule(const NamedLayout& layout, const Scheme& scheme) {
  for (const LayoutRule& rule : layout.rules) {
    if (rule.schemes.empty() || std::ranges::count(schemes_of(rule), scheme.name) != 0) return rule;
  }
  refuse("the layout {} has no form for scheme {}; it takes {}", layout.name, scheme.name,
         join(schemes_of(layout), ", "));
}

void extend(ExpertMaps& maps, const NamedLayout& layout, const Scheme& scheme) {
  const LayoutRule& rule = find_rule(layout, scheme);
  const auto require_multiple = [&](std::string_view name, int64_t size, int64_t multiple) {
    if (size % multiple == 0) return;
    refuse("the layout {} needs the {} size of scheme {} to be a multiple of {}, not {}; {} would work",
           layout.name, name, scheme.name, multiple, size, round_up(size, multiple));
  };
  require_multiple("hidden", maps.hidden, rule.hidden_multiple);
  require_multiple("intermediate", maps.intermediate, rule.intermediate_multiple);
  rule.extend(maps);
}

// The maps of an expert's tensors by name, run in one direction. Other tensors pass through.
class Arrangement {
 public:
  Arrangement(const Problem& problem, std::string_view layout, bool forward) : forward_(forward) {
    const LayerSpec& spec = layer_spec(problem);
    const Scheme& scheme = spec.scheme;
    const int64_t experts = problem.experts->count() + (spec.shared_fused ? 1 : 0);
    ExpertMaps maps = layouts::canonical_maps(scheme.weights, spec.hidden, spec.intermediate,
                                              spec.activation.gated, experts);
    const std::vector<std::string> names = split_list(layout, '+');
    if (names.empty()) refuse("a layout needs a name, such as canonical");
    for (const std::string& name : names) {
      const NamedLayout& named = find_by_name(layouts::named_layouts(), name, "layout");
      if (!named.keeps_order && &name != &names.back())
        refuse("in the layout '{}', {} must come last", layout, named.name);
      extend(maps, named, scheme);
    }
    add(maps.w13, "13", scheme.weights);
    add(maps.w2, "2", scheme.weights);
  }

  Tensor run(std::string_view name, const Tensor& tensor) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) return tensor;
    const IndexMap& map = found->second.map;
    const Shape shape = result_shape(name, tensor.shape());
    return (forward_ ? map.apply(tensor.reshaped(map.input_shape()))
                     : map.invert(tensor.reshaped(map.shape())))
        .reshaped(shape);
  }

  Shape result_shape(std::string_view name, const Shape& shape) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) return shape;
    const auto& [map, column] = found->second;
    const Shape canonical = column ? Shape{map.input_shape()[0]} : map.input_shape();
    const Shape arranged = column ? Shape{map.rows()} : map.shape();
    const Shape& expected = forward_ ? canonical : arranged;
    if (shape != expected)
      refuse("each expert's '{}' must be {}, not {}", name, to_string(expected), to_string(shape));
    return forward_ ? arranged : canonical;
  }

 private:
  struct Entry {
    IndexMap map;
    bool column;  // the tensor has one axis, and the map takes it as a column
  };

  void add(const layouts::ProjectionMaps& maps, const std::string& digits, const Quantization& quantization) {
    entries_.emplace("w" + digits, Entry{maps.codes, false});
    entries_.emplace("b" + digits, Entry{maps.bias, true});
    if (!maps.scales) return;
    entries_.emplace("w" + digits + "_scale", Entry{*maps.scales, !quantization.blocked()});
    entries_.emplace("w" + digits + "_zero", Entry{*maps.scales, false});
  }

  bool forward_;
  std::map<std::string, Entry, std::less<>> entries_;
};

class ArrangedExperts : public ExpertStore {
 public:
  ArrangedExperts(std::shared_ptr<const ExpertStore> source, Arrangement arrangement)
      : source_(std::move(source)), arrangement_(std::move(arrangement)), types_(source_->types()) {
    for (auto& [name, type] : types_) type.shape = arrangement_.result_shape(name, type.shape);
  }

  int64_t count() const override { return source_->count(); }
  TensorTypes types() const override { return types_; }
  TensorMap expert(int64_t local_index) const override {
    TensorMap tensors = source_->expert(local_index);
    for (auto& [name, tensor] : tensors) tensor = arrangement_.run(name, tensor);
    return tensors;
  }

 private:
  std::shared_ptr<const ExpertStore> source_;
  Arrangement arrangement_;
  TensorTypes types_;
};

Problem rearrange(Problem problem, std::string_view layout, bool forward) {
  if (same_name(layout, "canonical")) return problem;
  Arrangement arrangement(problem, layout, forward);
  if (layer_spec(problem).shared_fused) {
    constexpr std::string_view kPrefix = "shared_";
    for (auto& [name, tensor] : problem.weights) {
      if (name.starts_with(kPrefix)) tensor = arrangement.run(name.substr(kPrefix.size()), tensor);
    }
  }
  problem.experts = std::make_shared<ArrangedExperts>(problem.experts, std::move(arrangement));
  return problem;
}

}  // namespace

std::vector<WeightLayoutInfo> weight_layouts() {
  std::vector<WeightLayoutInfo> infos;
  for (const NamedLayout& layout : layouts::named_layouts()) {
    infos.push_back({std::string(layout.name), std::string(layout.description), schemes_of(layout)});
  }
  return infos;
}

Problem arrange_weights(const Problem& canonical, std::string_view layout) {
  return rearrange(canonical, layout, true);
}

Problem restore_weights(const Problem& arranged, std::string_view layout) {
  return rearrange(arranged, layout, false);
}

}  // namespace moecheck
