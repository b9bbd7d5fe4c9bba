#include "cases/checkpoints/checkpoint.h"

#include <random>

#include "cases/checkpoints/conversion.h"
#include "cases/checkpoints/stored_layer.h"
#include "cases/checkpoints/weight_files.h"
#include "cases/files/about_file.h"
#include "cases/generate/case_line.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer_tensors.h"
#include "reference/layer/partial_blocks.h"
#include "reference/layer/sharding.h"
#include "reference/layer/token_pass.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultTokens = 16;
constexpr int64_t kMostInputElements = int64_t{1} << 31;

Tensor normed_logits(const NormedRouter& router, const Tensor& input) {
  if (input.rank() != 2)
    refuse("the router's input has shape {}, and must be [tokens,hidden]", to_string(input.shape()));
  const std::array<TokenStep, 1> norm{step::Normalize{router.eps}};
  const Problem alone{.inputs = {{"x", run_token_steps(norm, kF32, input)}},
                      .weights = {{"router_weight", router.weight}}};
  return router_logits({}, alone);
}

TensorMap given_inputs(const TensorMap& tensors, const StoredLayer& layer) {
  TensorMap inputs{{"x", as_format(require_tensor(tensors, "hidden_states"), *layer.spec.scheme.dtype)}};
  if (layer.problem.find("tid2eid")) {
    const Tensor& ids = require_tensor(tensors, "input_ids");
    inputs["input_ids"] = Tensor::from_values(DType::I64, ids.shape(), to_integers(ids));
  }
  if (layer.normed_router)
    inputs["logits"] = normed_logits(*layer.normed_router, require_tensor(tensors, "router_hidden_states"));
  return inputs;
}

TensorMap stored_inputs(const fs::path& path, const StoredLayer& layer) {
  const TensorMap tensors = read_safetensors(path).tensors;
  return about_file(path, [&] { return given_inputs(tensors, layer); });
}

TensorMap seeded_inputs(const StoredLayer& layer, const CheckpointOptions& options) {
  const int64_t tokens = options.tokens.value_or(kDefaultTokens);
  const int64_t most = kMostInputElements / layer.spec.model_hidden();
  if (tokens < 0 || tokens > most) refuse("tokens must be between 0 and {}, not {}", most, tokens);
  std::optional<float> static_scale;
  if (const Tensor scale = layer.problem.find("x_scale")) static_scale = scale.values<float>()[0];
  TensorMap inputs{{"x", generate_tokens(layer.spec.scheme, tokens, layer.spec.model_hidden(), options.seed,
                                         static_scale)}};
  if (layer.normed_router) inputs["logits"] = normed_logits(*layer.normed_router, inputs.at("x"));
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
    const bool keeps_groups =
        own.weights.takes_group_size() && weight_format_name(named) == weight_format_name(own);
    return named.weights.scaled()
               ? find_scheme(options.scheme,
                             {.dtype = own.dtype, .group_size = keeps_groups ? own.group_size() : 0})
               : named;
  }
  if (!layer.other_activations.empty() && !options.weight_only) {
    refuse("no scheme has its {}; --scheme {} checks them with that scheme's activations",
           layer.other_activations, own.name);
  }
  return own;
}

// Loaders slice first and quantize then, so a rank's scales depend on the TP size.
Problem prepare_rank(const Problem& whole, const Scheme& target, const CheckpointOptions& options) {
  const Problem converted = convert_layer(whole, target);
  if (const PartialBlocks way = usual_partial_blocks(converted, options.tp.size); way != PartialBlocks::None)
    return shard_layer(with_whole_blocks(converted, options.tp.size, way), options.tp, options.ep);
  // Only for its refusals: cutting the converted layer tells which TP sizes leave whole scale blocks.
  shard_layer(converted, options.tp, options.ep);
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
  const Scheme target = target_scheme(layer, options);
  if (activation_format_name(target) == layer.calibrated_format)
    layer.problem.weights.merge(layer.input_scales);
  const bool seeded = !options.inputs && (options.tokens || !fs::exists(folder / kExpectedFile, error));
  layer.problem.inputs = options.inputs ? given_inputs(*options.inputs, layer)
                         : seeded       ? seeded_inputs(layer, options)
                                        : stored_inputs(folder / kExpectedFile, layer);

  const Problem whole = options.fuse_shared ? fuse_shared_expert(layer.problem) : layer.problem;
  Case result{.problem = prepare_rank(whole, target, options)};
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
