// The one layer that stands for a model under `--model`.
#include <algorithm>

#include "cases/checkpoints/hub_cache.h"
#include "cases/checkpoints/model_config.h"
#include "cases/files/about_file.h"
#include "cases/files/find_cases.h"
#include "cases/generate/case_line.h"
#include "reference/core/file_error.h"

namespace moecheck {
namespace {

// A model's first layers are often special: they route by token id, or were left in 16 bits.
int64_t typical_layer(const ModelConfig& config) {
  std::vector<int64_t> layers(config.layers.sparse.begin(), config.layers.sparse.end());
  std::ranges::stable_partition(layers, [&](int64_t layer) { return !config.layers.hashed.contains(layer); });
  const auto quantized = std::ranges::find_if(
      layers, [&](int64_t layer) { return config.quantization.quantizes_experts(layer); });
  return quantized != layers.end() ? *quantized : layers.front();
}

[[noreturn]] void refuse_formats(const Model& unquantized, std::string_view cause) {
  refuse("{}. To check its shapes in a scheme of your choice, give --scheme and this case line: \"{}\"",
         cause, to_string(case_line_for(unquantized)));
}

Model typical_model(const ModelConfig& config) {
  const int64_t layer = typical_layer(config);
  Model model = config.with_limits_of(layer);
  model.scheme = model.dtype->name;
  if (config.layers.hashed.contains(layer)) {
    if (config.vocabulary == 0) refuse("it has no 'vocab_size', which routing by token id needs");
    model.vocabulary = config.vocabulary;
    model.selection_bias = false;
  }
  const auto [routed, shared] = config.formats(layer);
  for (const LinearFormat& format : {routed, shared.value_or(routed)}) {
    if (!format.other_activations.empty()) refuse_formats(model, "no scheme has its " + to_string(format));
  }
  if (routed.may_be_fp4) {
    refuse_formats(model,
                   fmt::format("'expert_dtype' leaves open whether its experts are in {} or in FP4, which "
                               "only a checkpoint's tensors tell",
                               to_string(routed)));
  }
  if (!config.other_dtype.empty())
    refuse_formats(
        model, fmt::format("its 'dtype' is {}, and a layer's is bfloat16 or float16", config.other_dtype));

  const auto scheme_of = [&](const LinearFormat& format) {
    return format.scheme.empty() ? std::string(model.dtype->name) : format.scheme;
  };
  model.scheme = scheme_of(routed);
  model.group_size = routed.group_size;
  model.zero_points = routed.zero_points;
  model.static_scales = routed.static_scales;
  if (shared && scheme_of(*shared) != model.scheme) model.shared_scheme = scheme_of(*shared);
  if (!shared) return model;
  const Scheme scheme = find_scheme(model.scheme, {.dtype = model.dtype, .group_size = model.group_size});
  const int64_t group = find_scheme(scheme_of(*shared), {.group_size = shared->group_size}).group_size();
  if (group != find_shared_scheme(scheme_of(*shared), scheme).group_size()) model.shared_group_size = group;
  return model;
}

std::filesystem::path config_file(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) return current_snapshot(path) / "config.json";
  if (std::filesystem::exists(path, error)) return path;
  std::string suggestion;
  for (const Model& preset : model_presets()) {
    if (same_name(preset.name, path.filename().native()))
      suggestion = fmt::format("did you mean the preset '{}'?", preset.name);
  }
  if (is_hub_name(path.native()))
    return cached_snapshot(path.native(), suggestion.empty() ? "" : " ; or " + suggestion) / "config.json";
  if (!suggestion.empty()) refuse_file(path.native(), "there is no such folder; {}", suggestion);
  return path;
}

}  // namespace

Model model_from_config(const std::filesystem::path& path) {
  const std::filesystem::path file = config_file(path);
  const ModelConfig config = read_model_config(file);
  return about_file(file, [&] { return typical_model(config); });
}

}  // namespace moecheck
