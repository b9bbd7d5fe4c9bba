#include "cases/checkpoints/checkpoint.h"

#include <random>

#include "cases/checkpoints/conversion.h"
#include "cases/checkpoints/stored_layer.h"
#include "cases/checkpoints/weight_files.h"
#include "cases/files/about_file.h"
#include "cases/generate/case_line.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer_tensors.h"
#include "reference/layer/sharding.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultTokens = 16;
constexpr int64_t kMostInputElements = int64_t{1} << 31;

TensorMap stored_inputs(const fs::path& path, const StoredLayer& layer) {
  const TensorMap tensors = read_safetensors(path).tensors;
  return about_file(path, [&] {
    TensorMap inputs{{"x", as_format(require_tensor(tensors, "hidden_states"), *layer.spec.scheme.dtype)}};
    if (layer.problem.find("tid2eid")) {
      const Tensor& ids = require_tensor(tensors, "input_ids");
      inputs["input_ids"] = Tensor::from_values(DType::I64, ids.shape(), to_integers(ids));
    }
    return inputs;
  });
}

TensorMap seeded_inputs(const StoredLayer& layer, const CheckpointOptions& options) {
  const int64_t tokens = options.tokens.value_or(kDefaultTokens);
  const int64_t most = kMostInputElements / layer.spec.model_hidden();
  if (tokens < 0 || tokens > most) refuse("tokens must be between 0 and {}, not {}", most, tokens);
  std::optional<float> static_scale;
  if (const Tensor scale = layer.problem.find("x_scale")) static_scale = scale.values<float>()[0];
  TensorMap inputs{{"x", generate_tokens(layer.spec.scheme, tokens, layer.spec.model_hidden(), options.seed,
                                         static_scale)}};
  if (const Tensor table = layer.problem.find("tid2eid")) {
    std::mt19937_64 random(options.seed);  // the standard fixes its bits
    std::vector<int64_t> ids(tokens);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % table.dim(0));
    inputs["input_ids"] = Tensor::from_values(DType::I64, {tokens}, ids);
  }
  return inputs;
}

Scheme target_scheme(const StoredLayer& layer, const CheckpointOptions& options) {
  const Scheme& own = layer.spec.scheme;
  if (!options.scheme.empty()) {
    const Scheme named = find_scheme(options.scheme);
    if (named.weights.zero_point && own.weights.zero_point) return own;  // with its own group size
    return named.weights.scaled() ? find_scheme(options.scheme, {.dtype = own.dtype}) : named;
  }
  if (!layer.other_activations.empty() && !options.weight_only) {
    refuse("no scheme has its {}; --scheme {} checks them with that scheme's activations",
           layer.other_activations, own.name);
  }
  return own;
}

// Loaders slice first and quantize then, so a rank's scales depend on the TP size.
Problem prepare_rank(const Problem& whole, const Scheme& target, const CheckpointOptions& options) {
  // Only for its refusals: cutting the converted layer tells which TP sizes leave whole scale blocks.
  if (options.tp.size > 1) shard_layer(convert_layer(whole, target), options.tp, options.ep);
  return convert_layer(shard_layer(whole, options.tp, options.ep), target);
}

// What decides the weights.
std::string weight_options(int64_t layer, const LayerSpec& spec) {
  std::string words = fmt::format("layer={} scheme={}", layer, scheme_label(spec.scheme));
  if (spec.shared_fused) words += " shared=fused";
  if (spec.tp.size > 1) words += fmt::format(" tp={} tp_rank={}", spec.tp.size, spec.tp.index);
  if (spec.ep.size > 1) words += fmt::format(" ep={} ep_rank={}", spec.ep.size, spec.ep.index);
  return words;
}

// Without the final slash that a shell's completion adds.
std::string folder_name(const fs::path& folder) {
  const fs::path normal = folder.lexically_normal();
  return (normal.has_filename() ? normal : normal.parent_path()).native();
}

Case load(const fs::path& folder, const CheckpointOptions& options) {
  const ModelConfig config = read_model_config(folder / "config.json");
  const int64_t index = config.layers.choose(options.layer);
  StoredLayer layer = read_stored_layer(folder, config, index);
  std::error_code error;
  const bool seeded = options.tokens || !fs::exists(folder / kExpectedFile, error);
  layer.problem.inputs =
      seeded ? seeded_inputs(layer, options) : stored_inputs(folder / kExpectedFile, layer);

  const Problem whole = options.fuse_shared ? fuse_shared_expert(layer.problem) : layer.problem;
  Case result{.problem = prepare_rank(whole, target_scheme(layer, options), options)};
  check_layer_tensors(result.problem);
  const std::string words = weight_options(index, layer_spec(result.problem));
  result.weights_id = fmt::format("checkpoint {} {}", fs::canonical(folder, error).native(), words);
  result.line = folder_name(folder) + " " + words;
  if (seeded) result.line += fmt::format(" tokens={} seed={}", whole.find("x").dim(0), options.seed);
  return result;
}

}  // namespace

Case load_checkpoint_case(const fs::path& folder, const CheckpointOptions& options) {
  return about_file(folder, [&] { return load(folder, options); });
}

}  // namespace moecheck
