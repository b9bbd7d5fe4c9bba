#include "cases/checkpoints/checkpoint.h"

#include <numeric>
#include <utility>

#include "cases/files/atomic_file.h"
#include "cases/files/find_cases.h"
#include "cases/files/json.h"
#include "cases/files/safetensors.h"
#include "cases/generate/case_line.h"
#include "cases/models.h"
#include "reference/formats/convert.h"
#include "reference/layer/routes.h"
#include "reference/ops/ops.h"
#include "reference/quantize/quantizer.h"
#include "testing/errors.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kHidden = 256;
constexpr int64_t kWidth = 128;
const std::string kBlock = "model.layers.1.mlp.";
const std::string kStaticFp8 =
    R"("quantization_config": {"quant_method": "fp8", "activation_scheme": "static"})";

Tensor scalar(float value) { return f32_tensor({}, std::span(&value, 1)); }

// Values in [-1, 1) that differ with `salt`.
Tensor pattern(const Format& format, const Shape& shape, size_t salt = 0) {
  std::vector<float> values(element_count(shape));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<float>((i * 37 + salt * 11) % 251) / 128 - 1;
  return encode_all(format, shape, values);
}

Tensor weight_values(const Case& loaded, int64_t expert) {
  return dequantize(load_expert(layer_spec(loaded.problem), loaded.problem, expert).w13);
}

// A Qwen3 model of two experts, whose layer 0 is dense and layer 1 is not.
class Checkpoint : public ::testing::Test {
 protected:
  Checkpoint() {
    configure("");
    tensors[kBlock + "gate.weight"] = pattern(kBf16, {2, kHidden});
    for (const char* expert : {"experts.0", "experts.1"}) add_mlp(expert);
  }

  // `more` adds to the keys, or replaces them.
  void configure(const std::string& more) const {
    Json keys = parse_json(R"({"model_type": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 128,
        "num_experts": 2, "num_experts_per_tok": 1, "num_hidden_layers": 4, "mlp_only_layers": [0]})",
                           "");
    keys.update(parse_json("{" + more + "}", ""));
    write_file_atomically(folder / "config.json", to_json_text(keys));
  }

  void add_mlp(const std::string& module, const Format& format = kBf16) {
    for (const std::string projection : {"gate", "up", "down"}) {
      const std::string name = fmt::format("{}{}.{}_proj.weight", kBlock, module, projection);
      const Shape shape = projection == "down" ? Shape{kHidden, kWidth} : Shape{kWidth, kHidden};
      tensors[name] = pattern(format, shape, projection.size() + module.back());
      if (&format == &kE4m3) dtypes[name] = "F8_E4M3";
    }
  }

  // Gives each expert's linear the tensor `part`, made from the shape of its weight.
  void add_part(const std::string& part, const std::function<Tensor(const Shape&)>& make) {
    for (const auto& [name, tensor] : TensorMap(tensors)) {
      if (name.ends_with("_proj.weight"))
        tensors[name.substr(0, name.rfind('.') + 1) + part] = make(tensor.shape());
    }
  }

  void make_fp8() {
    for (const char* expert : {"experts.0", "experts.1"}) add_mlp(expert, kE4m3);
  }

  void make_static_fp8() {
    configure(kStaticFp8);
    make_fp8();
    add_part("weight_scale", [](const Shape&) { return scalar(0.5F); });
    add_part("input_scale", [](const Shape&) { return scalar(0.25F); });
  }

  Case load(const CheckpointOptions& options = {}) const {
    write_safetensors(folder / "model.safetensors", tensors, {}, dtypes);
    return load_checkpoint_case(folder.path(), options);
  }

  // The layer's tensors in `shard`, and another layer's in a shard that is absent.
  Case load_sharded(const std::string& shard) const {
    Params files{{"model.layers.2.mlp.gate.weight", "absent.safetensors"}};
    for (const auto& [name, tensor] : tensors) files.set(name, shard);
    write_file_atomically(folder / "model.safetensors.index.json",
                          "{\"weight_map\": " + to_json_text(files) + "}");
    return load_checkpoint_case(folder.path());
  }

  testing::TemporaryFolder folder;
  TensorMap tensors;
  Metadata dtypes;
};

TEST_F(Checkpoint, GivesItsFirstMoeLayerWithGateRowsFirst) {
  const Case loaded = load({.tokens = 3, .seed = 5});
  EXPECT_EQ(loaded.line, folder.path().native() + " layer=1 scheme=bf16 tokens=3 seed=5");
  EXPECT_EQ(loaded.problem.find("x").shape(), (Shape{3, kHidden}));
  const TensorMap expert = loaded.problem.experts->expert(1);
  EXPECT_EQ(expert.at("w13").slice(0, kWidth), tensors.at(kBlock + "experts.1.gate_proj.weight"));
  EXPECT_EQ(expert.at("w13").slice(kWidth, 2 * kWidth), tensors.at(kBlock + "experts.1.up_proj.weight"));
  EXPECT_EQ(loaded.weights_id, load().weights_id);
  EXPECT_NE(loaded.weights_id, load({.tp = {2, 1}}).weights_id);
}

TEST_F(Checkpoint, RefusesOtherLayersWithThoseThatWouldWork) {
  EXPECT_REFUSED(load({.layer = 0}), "layer 0 is dense, not an MoE layer; --layer can be 1-3");
  EXPECT_REFUSED(load({.layer = 4}), "layer 4 does not exist");
  EXPECT_REFUSED(load({.layer = 2}), "do not hold layer 2's router");
}

TEST_F(Checkpoint, IgnoresPredictionHeadsAndVisionTowers) {
  for (const std::string other : {"mtp.", "vision_model.model.", "sub"}) {
    tensors[other + "layers.1.mlp.gate.weight"] = scalar(0);
  }
  EXPECT_EQ(load().problem.find("router_weight"), tensors.at(kBlock + "gate.weight"));
}

TEST_F(Checkpoint, NeedsOnlyItsLayersShardsWhichMayBeLinks) {
  const testing::TemporaryFolder blobs;
  write_safetensors(blobs / "0123", tensors, {});
  fs::create_symlink(fs::relative(blobs / "0123", folder.path()), folder / "one.safetensors");
  EXPECT_EQ(load_sharded("one.safetensors").problem.experts->count(), 2);
  EXPECT_REFUSED(load_checkpoint_case(folder.path(), {.layer = 2}), "is missing");
  EXPECT_REFUSED(load_sharded("two.safetensors"), "the shard two.safetensors is missing");

  fs::create_directory_symlink(blobs.path(), folder / "linked");
  for (const fs::path& name :
       {blobs / "0123", fs::relative(blobs / "0123", folder.path()), fs::path("linked/0123")}) {
    EXPECT_REFUSED(load_sharded(name), "leads outside the checkpoint");
  }
}

// An int32 matrix, from what each nibble of each word holds.
Tensor packed(int64_t rows, int64_t cols, const std::function<int64_t(int64_t, int64_t, int64_t)>& nibble) {
  std::vector<int32_t> words(rows * cols);
  for (int64_t at = 0; at < 8 * rows * cols; ++at)
    words[at / 8] |= static_cast<int32_t>(nibble(at / 8 / cols, at / 8 % cols, at % 8) << (4 * (at % 8)));
  return Tensor::from_values(DType::I32, {rows, cols}, words);
}

// The same INT4 weights, in groups of 32, as each producer stores them.
class Int4Checkpoint : public Checkpoint {
 protected:
  static int64_t code(int64_t row, int64_t col) { return (row * 5 + col * 3 + col / 7) % 16; }
  static int64_t zero(int64_t row, int64_t group) { return 1 + (row + group * 4) % 15; }
  static float scale(int64_t row, int64_t group) { return static_cast<float>(1 + (row + 3 * group) % 7); }

  static Tensor scales(const Shape& weight, bool transposed, const Format& dtype = kBf16) {
    const int64_t groups = weight[1] / 32;
    std::vector<float> values(weight[0] * groups);
    for (int64_t row = 0; row < weight[0]; ++row) {
      for (int64_t group = 0; group < groups; ++group)
        values[transposed ? group * weight[0] + row : row * groups + group] = scale(row, group);
    }
    return encode_all(dtype, transposed ? Shape{groups, weight[0]} : Shape{weight[0], groups}, values);
  }

  void finish(const std::string& quantization, const std::string& more = "") {
    configure(R"("quantization_config": {)" + quantization + "}" + more);
    std::erase_if(tensors, [](const auto& entry) { return entry.first.ends_with("_proj.weight"); });
  }

  void expect_weights() const {
    const std::vector<float> values = to_floats(weight_values(load({.scheme = "int4_a16"}), 1));
    std::vector<float> expected(2 * kWidth * kHidden);
    for (int64_t at = 0; at < std::ssize(expected); ++at) {
      const int64_t row = at / kHidden % kWidth;
      const int64_t col = at % kHidden;
      expected[at] = static_cast<float>(code(row, col) - zero(row, col / 32)) * scale(row, col / 32);
    }
    EXPECT_EQ(values, expected);
  }
};

TEST_F(Int4Checkpoint, IsReadFromCompressedTensors) {
  add_part("weight_packed", [](const Shape& w) {
    return packed(w[0], w[1] / 8, [](auto n, auto c, auto j) { return code(n, 8 * c + j); });
  });
  add_part("weight_zero_point", [](const Shape& w) {
    return packed(w[0] / 8, w[1] / 32, [](auto n, auto g, auto j) { return zero(8 * n + j, g); });
  });
  add_part("weight_scale", [](const Shape& w) { return scales(w, false); });
  finish(R"("quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["Linear"],
      "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": false}}})");
  expect_weights();
}

TEST_F(Int4Checkpoint, IsReadFromAwq) {
  static constexpr std::array kOrder{0, 2, 4, 6, 1, 3, 5, 7};
  add_part("qweight", [](const Shape& w) {
    return packed(w[1], w[0] / 8, [](auto c, auto n, auto j) { return code(8 * n + kOrder[j], c); });
  });
  add_part("qzeros", [](const Shape& w) {
    return packed(w[1] / 32, w[0] / 8, [](auto g, auto n, auto j) { return zero(8 * n + kOrder[j], g); });
  });
  add_part("scales", [](const Shape& w) { return scales(w, true, kFp16); });
  finish(R"("quant_method": "awq", "bits": 4, "group_size": 32)", R"(, "dtype": "float16")");
  expect_weights();
  tensors[kBlock + "experts.0.up_proj.scales"] = pattern(kBf16, {kHidden / 32, kWidth});
  EXPECT_REFUSED(load(), "which would round them");
}

TEST_F(Int4Checkpoint, IsReadFromGptq) {
  add_part("qweight", [](const Shape& w) {
    return packed(w[1] / 8, w[0], [](auto c, auto n, auto j) { return code(n, 8 * c + j); });
  });
  add_part("qzeros", [](const Shape& w) {
    return packed(w[1] / 32, w[0] / 8, [](auto g, auto n, auto j) { return zero(8 * n + j, g) - 1; });
  });
  add_part("scales", [](const Shape& w) { return scales(w, true); });
  const std::string gptq = R"("quant_method": "gptq", "bits": 4, "group_size": 32, "sym": )";
  finish(gptq + "false");
  expect_weights();
  finish(gptq + R"(false, "checkpoint_format": "gptq_v2")");
  EXPECT_EQ(load().problem.experts->expert(0).at("w2_zero").values<uint8_t>()[0], zero(0, 0) - 1);
  finish(gptq + "true");
  EXPECT_REFUSED(load(), "has zero points other than 8");
  tensors[kBlock + "experts.0.gate_proj.g_idx"] = Tensor(DType::I32, {kHidden});
  EXPECT_REFUSED(load(), "reorders the groups");
}

TEST_F(Checkpoint, HasMxfp8Weights) {
  configure(R"("quantization_config": {"quant_method": "mxfp8"})");
  make_fp8();
  add_part("weight_scale_inv", [](const Shape& shape) {
    return Tensor::from_values(DType::U8, {shape[0], shape[1] / 32},
                               std::vector<uint8_t>(shape[0] * shape[1] / 32, 129));
  });
  EXPECT_EQ(to_floats(weight_values(load(), 0))[1],
            4 * decode_all(kE4m3, tensors.at(kBlock + "experts.0.gate_proj.weight"))[1]);
}

TEST_F(Checkpoint, SaysHowToDownloadItsLayersShards) {
  const fs::path snapshot = folder / "models--Owner--Small/snapshots/0123";
  fs::create_directories(snapshot);
  fs::copy(folder / "config.json", snapshot);
  write_file_atomically(snapshot / "model.safetensors.index.json", R"({"weight_map": {
      "model.layers.1.mlp.gate.weight": "a", "model.layers.1.mlp.experts.0.up_proj.weight": "b",
      "model.layers.2.mlp.gate.weight": "ab"}})");
  EXPECT_REFUSED(load_checkpoint_case(snapshot), "hf download Owner/Small --revision 0123 a b");
}

TEST_F(Checkpoint, HasUngatedExpertsBetweenTwoProjections) {
  configure(R"("model_type": "nemotron_h", "hidden_size": 384, "moe_latent_size": 256,
      "routed_scaling_factor": 1, "moe_shared_expert_intermediate_size": 0)");
  const std::string mixer = "backbone.layers.1.mixer.";
  for (const auto& [name, tensor] : std::exchange(tensors, {})) {
    if (name.find("gate") == std::string::npos) tensors[mixer + name.substr(kBlock.size())] = tensor;
  }
  tensors[mixer + "gate.weight"] = pattern(kBf16, {2, 384});
  tensors[mixer + "gate.e_score_correction_bias"] = pattern(kF32, {2});
  tensors[mixer + "fc1_latent_proj.weight"] = pattern(kBf16, {kHidden, 384});
  tensors[mixer + "fc2_latent_proj.weight"] = pattern(kBf16, {384, kHidden});
  const Problem layer = load().problem;
  EXPECT_EQ(layer.find("x").dim(1), 384);
  EXPECT_EQ(layer.find("latent_down"), tensors.at(mixer + "fc1_latent_proj.weight"));
  EXPECT_EQ(layer.experts->expert(1).at("w13"), tensors.at(mixer + "experts.1.up_proj.weight"));
  EXPECT_EQ(load({.scheme = "int8", .tp = {2, 1}}).problem.experts->expert(0).at("w2").shape(),
            (Shape{kHidden, kWidth / 2}));
}

TEST_F(Checkpoint, StacksGateAndUpThatAreFusedApart) {
  configure(R"("model_type": "step3p5", "share_expert_dim": 128, "first_k_dense_replace": 1)");
  tensors.clear();
  add_mlp("share_expert");
  const std::string layer = "model.layers.1.";
  for (const auto& [name, tensor] : std::exchange(tensors, {}))
    tensors[layer + name.substr(kBlock.size())] = tensor;
  tensors[layer + "moe.gate.weight"] = pattern(kBf16, {2, kHidden});
  tensors[layer + "moe.router_bias"] = pattern(kF32, {2});
  tensors[layer + "moe.gate_proj.weight"] = pattern(kBf16, {2, kWidth, kHidden}, 1);
  tensors[layer + "moe.up_proj.weight"] = pattern(kBf16, {2, kWidth, kHidden}, 2);
  tensors[layer + "moe.down_proj.weight"] = pattern(kBf16, {2, kHidden, kWidth});
  const Problem loaded = load().problem;
  const Tensor w13 = loaded.experts->expert(1).at("w13").reshaped({2, kWidth, kHidden});
  EXPECT_EQ(w13.slice(0, 1), tensors.at(layer + "moe.gate_proj.weight").slice(1, 2));
  EXPECT_EQ(w13.slice(1, 2), tensors.at(layer + "moe.up_proj.weight").slice(1, 2));
  EXPECT_EQ(loaded.find("shared_w2"), tensors.at(layer + "share_expert.down_proj.weight"));
}

TEST_F(Checkpoint, IsFoundInAHubCacheByItsMainBranch) {
  const Case clean = load();
  const fs::path cache = folder / "hub été" / "models--Qwen--Small";
  const fs::path snapshot = cache / "snapshots" / "new";
  for (const char* part : {"blobs", "refs", "snapshots/new", "snapshots/old"})
    fs::create_directories(cache / part);
  for (const std::string name : {"config.json", "model.safetensors"}) {
    fs::rename(folder / name, cache / "blobs" / name.substr(0, 5));
    fs::create_symlink("../../blobs/" + name.substr(0, 5), snapshot / name);
  }
  fs::create_symlink("../../blobs/confi", cache / "snapshots/old/config.json");
  write_file_atomically(cache / "refs/main", "new");
  EXPECT_EQ(find_cases(folder.path()), std::vector{snapshot});
  EXPECT_EQ(all_tensors(load_checkpoint_case(snapshot).problem), all_tensors(clean.problem));
  EXPECT_EQ(model_from_config(cache).hidden, kHidden);
  write_file_atomically(cache / "refs/main", "../blobs");
  EXPECT_REFUSED(find_cases(cache), "the snapshot that it names is missing");
}

TEST_F(Checkpoint, RefusesWeightsThatDoNotFitItsConfig) {
  EXPECT_REFUSED(load_checkpoint_case(folder.path()), "neither model.safetensors nor");
  tensors[kBlock + "experts.1.down_proj.bias"] = scalar(1);
  EXPECT_REFUSED(load(), "bias F32[], weight BF16[256,128], which is no supported form");
  tensors.erase(kBlock + "experts.1.up_proj.weight");
  EXPECT_REFUSED(load(), "the projection 'model.layers.1.mlp.experts.1.up_proj' is missing");
  configure(R"("moe_intermediate_size": 64)");
  EXPECT_REFUSED(load(), "the [64,256] weight that config.json calls for");
}

TEST_F(Checkpoint, RefusesUnknownModelsAndMethodsByName) {
  const auto with_method = [&](const std::string& keys) {
    configure("\"quantization_config\": {" + keys + "}");
    return load();
  };
  EXPECT_REFUSED(with_method(R"("quant_method": "hqq")"), "'hqq' is not supported (supported: fp8, mxfp4,");
  EXPECT_REFUSED(with_method(R"("quant_method": "modelopt", "quant_algo": "NVFP4_SVD")"), "'NVFP4_SVD'");
  EXPECT_REFUSED(with_method(R"("quant_method": "compressed-tensors", "format": "pack-quantized")"),
                 "'pack-quantized'");
  EXPECT_REFUSED(with_method(R"("quant_method": "fp8", "weight_block_size": [1, 64])"), "weight_block_size");
  EXPECT_REFUSED(with_method(R"("quant_method": "compressed-tensors", "config_groups": {"a": {"weights":
      {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": false}}})"),
                 "'asymmetric int8 channel'");
  configure(R"("model_type": "qwen3_meo")");
  EXPECT_REFUSED(load(), "the model_type 'qwen3_meo' is not supported");
  configure(R"("hidden_size": 1e15)");
  EXPECT_REFUSED(load(), "'hidden_size' must be between 1 and");
}

TEST_F(Checkpoint, RefusesStaticScalesOn16BitWeightsUnlessTheyAreExcluded) {
  EXPECT_REFUSED(load({.scheme = "nvfp4"}), "needs static input scales, which this checkpoint does not have");
  configure(kStaticFp8);
  EXPECT_REFUSED(load({.scheme = "fp8_tensor"}), "static input scales need a checkpoint that was quantized");
  for (const char* excluded : {"model.layers.1", "*.layers.1.mlp.*", "re:.*layers[.]1[.]"}) {
    configure(kStaticFp8.substr(0, kStaticFp8.size() - 1) +
              fmt::format(R"(, "ignored_layers": ["{}"]}})", excluded));
    EXPECT_EQ(to_params(load().problem).text("scheme"), "bf16");
  }
}

TEST_F(Checkpoint, TakesTheLargestInputScaleButOnlyOneForGateAndUp) {
  make_static_fp8();
  tensors[kBlock + "experts.1.down_proj.input_scale"] = scalar(3);
  EXPECT_EQ(to_floats(load().problem.find("act_scale")), std::vector<float>{3});
  tensors[kBlock + "experts.1.up_proj.input_scale"] = scalar(0.26F);
  EXPECT_REFUSED(load(), "differ, but one GEMM computes both");
  std::erase_if(tensors, [](const auto& entry) { return entry.first.ends_with("input_scale"); });
  EXPECT_REFUSED(load(), "has no input scale");
}

TEST_F(Checkpoint, NormalizesToFnuzWithTheSameValues) {
  make_static_fp8();
  tensors[kBlock + "experts.1.up_proj.weight_scale"] = scalar(4);
  const Case fnuz = load({.scheme = "FP8-tensor-fnuz"});
  EXPECT_EQ(to_floats(fnuz.problem.experts->expert(1).at("w13_scale")), (std::vector<float>{1, 8}));
  EXPECT_EQ(to_floats(fnuz.problem.find("x_scale")), std::vector<float>{0.5F});
  EXPECT_EQ(to_floats(weight_values(fnuz, 0)), to_floats(weight_values(load(), 0)));
  EXPECT_REFUSED(load({.scheme = "int8"}), "--scheme can be fp8_tensor, fp8_tensor_fnuz");
}

TEST_F(Checkpoint, QuantizesAfterSlicing) {
  const Tensor slice = load({.tp = {2, 1}}).problem.experts->expert(0).at("w2");
  for (const char* name : {"fp16", "int8", "fp8_tensor", "fp8_channel_fnuz", "mxfp8", "mxfp4_a16"}) {
    SCOPED_TRACE(name);
    const Problem rank = load({.scheme = name, .tp = {2, 1}}).problem;
    const Quantization weights = find_scheme(name).weights;
    EXPECT_EQ(types_of(rank.experts->expert(0)), rank.experts->types());
    EXPECT_EQ(dequantize(load_expert(layer_spec(rank), rank, 0).w2),
              dequantize(quantize(slice, weights, default_weight_quantizer(weights))));
  }
  for (const char* name : {"fp8_block", "int4_a16"}) {
    const Problem whole = load({.scheme = name}).problem;
    EXPECT_EQ(types_of(whole.experts->expert(0)), whole.experts->types());
  }
  EXPECT_REFUSED(load({.scheme = "int4_a16", .tp = {2, 0}}), "tp_size 2 splits a scale block of 128");
  EXPECT_EQ(layer_spec(load({.scheme = "fp8_block", .tp = {2, 0}}).problem).scheme.group_size(), 64);
}

TEST_F(Checkpoint, ReadsBlockScalesStoredAsExponents) {
  configure(R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})");
  make_fp8();
  add_part("weight_scale_inv", [](const Shape& shape) {
    return Tensor::from_values(DType::U8, {shape[0] / 128, shape[1] / 128}, std::vector<uint8_t>{126, 129});
  });
  EXPECT_EQ(to_floats(load().problem.experts->expert(0).at("w2_scale")), (std::vector<float>{0.5F, 4}));
  EXPECT_EQ(to_floats(load({.tp = {2, 1}}).problem.experts->expert(0).at("w2_scale")),
            (std::vector<float>{0.5F, 0.5F, 4, 4}));
  configure(R"("quantization_config": {"quant_method": "fp8"})");
  EXPECT_REFUSED(load(), "declares fp8_tensor, but");
}

TEST_F(Checkpoint, KeepsItsWeightsUnderOtherActivations) {
  configure(
      R"("quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights":
      {"type": "float", "num_bits": 8, "strategy": "channel"}, "input_activations": null}}})");
  make_fp8();
  add_part("weight_scale", [](const Shape& shape) { return pattern(kBf16, {shape[0], 1}); });
  EXPECT_EQ(layer_spec(load().problem).scheme.name, "fp8_channel_a16");
  EXPECT_EQ(load({.scheme = "fp8_channel"}).problem.experts->expert(0).at("w13_scale").shape(),
            Shape{2 * kWidth});
}

TEST_F(Checkpoint, ReadsAGatedSharedExpert) {
  EXPECT_REFUSED(load({.fuse_shared = true}), "no shared expert");
  configure(R"("model_type": "qwen3_next", "shared_expert_intermediate_size": 128)");
  add_mlp("shared_expert");
  tensors[kBlock + "shared_expert_gate.weight"] = pattern(kBf16, {1, kHidden});
  const Problem layer = load().problem;
  EXPECT_EQ(layer.find("shared_w2"), tensors.at(kBlock + "shared_expert.down_proj.weight"));
  EXPECT_EQ(layer.find("shared_gate"), tensors.at(kBlock + "shared_expert_gate.weight"));
  EXPECT_EQ(to_params(layer).text("routing.post"), "sum");
  EXPECT_EQ(to_params(load({.scheme = "int8"}).problem).text("shared_scheme"), "int8");
  EXPECT_FALSE(load({.scheme = "int8", .ep = {2, 1}}).problem.find("shared_w2"));
  EXPECT_REFUSED(load({.fuse_shared = true}), "gated shared expert cannot be fused");
}

TEST_F(Checkpoint, GivesTheFormatsThatItsConfigAloneDoes) {
  make_static_fp8();
  add_mlp("shared_expert");
  tensors[kBlock + "shared_expert_gate.weight"] = pattern(kBf16, {1, kHidden});
  const std::string model = R"("model_type": "qwen3_next", "shared_expert_intermediate_size": 128)";
  configure(model + R"(, "quantization_config": {"quant_algo": "FP8", "ignore": ["*shared_expert*"]})");
  const Problem stored = load().problem;
  const Problem generated = generate(case_line_for(model_from_config(folder.path()))).problem;
  for (const char* key : {"scheme", "shared_scheme", "dtype"})
    EXPECT_EQ(to_params(generated).text(key), to_params(stored).text(key)) << key;
  EXPECT_TRUE(stored.find("x_scale") && generated.find("x_scale"));
  configure(model + R"(, "quantization_config": {"quant_method": "fp8"})");
  EXPECT_REFUSED(load(),
                 "declares fp8_tensor, but 'model.layers.1.mlp.shared_expert.gate_proj' is stored as bf16");
  configure(model);
  EXPECT_REFUSED(load(),
                 "declares 16 bits, but 'model.layers.1.mlp.experts.0.gate_proj' is stored as fp8_tensor");
}

TEST_F(Checkpoint, RefusesTensorsInAnotherDtypeThanItsConfigStates) {
  configure(R"("torch_dtype": "float16")");
  EXPECT_REFUSED(load(), "'dtype' is fp16, but 'model.layers.1.mlp.experts.0.gate_proj' is stored as bf16");
}

TEST_F(Checkpoint, RefusesTensorsThatItsLayerDoesNotHave) {
  for (const char* name : {"gate.bias", "gate.e_score_correction_bias", "shared_expert.up_proj.weight",
                           "experts.0.up_proj.lora_A.weight"}) {
    tensors[kBlock + name] = scalar(1);
    EXPECT_REFUSED(load(), kBlock + name + "' is no part of the layer");
    tensors.erase(kBlock + name);
  }
}

TEST_F(Checkpoint, FindsTheSelectionBiasAndSharedExpertUnderItsFamilysNames) {
  configure(R"("model_type": "hy_v3", "router_scaling_factor": 2)");
  tensors[kBlock + "router.gate.weight"] = tensors.extract(kBlock + "gate.weight").mapped();
  tensors[kBlock + "expert_bias"] = pattern(kF32, {2});
  add_mlp("shared_mlp");
  const Problem layer = load().problem;
  EXPECT_EQ(layer.find("bias"), tensors.at(kBlock + "expert_bias"));
  EXPECT_EQ(layer.find("shared_w2"), tensors.at(kBlock + "shared_mlp.down_proj.weight"));
  EXPECT_EQ(to_params(layer).real("routing.scale"), 2);
}

// With H = 2I, gate_up_proj has one shape both ways.
TEST_F(Checkpoint, TellsPlainFusedExpertsFromTransposedOnes) {
  const TensorMap stacked = stack_experts(*load().problem.experts);
  configure(R"("model_type": "qwen3_vl_moe_text")");
  std::erase_if(tensors, [](const auto& entry) { return entry.first.ends_with("_proj.weight"); });
  tensors[kBlock + "experts.gate_up_proj"] = stacked.at("w13");
  tensors[kBlock + "experts.down_proj"] = stacked.at("w2");
  EXPECT_EQ(stack_experts(*load().problem.experts), stacked);
  tensors[kBlock + "experts.down_proj"] = stacked.at("w2").reshaped({2, kWidth, kHidden});
  EXPECT_EQ(load().problem.experts->expert(0).at("w13").values<uint16_t>()[1],
            stacked.at("w13").values<uint16_t>()[kHidden]);
  tensors[kBlock + "experts.gate_up_proj"] = pattern(kE4m3, {2, kHidden, kHidden});
  EXPECT_REFUSED(load(), "which is no supported form of");
}

TEST_F(Checkpoint, ConfigsAgreeWithPresets) {
  const auto expect_preset = [&](const std::string& name, const std::string& config) {
    write_file_atomically(folder / "config.json", config);
    const auto fields = [](const Model& model) {
      return std::tuple(model.experts, model.hidden, model.intermediate, model.router, model.activation,
                        model.weight_on, model.shared_intermediate, model.selection_bias, model.router_bias,
                        model.expert_biases, model.scheme);
    };
    EXPECT_TRUE(fields(model_from_config(folder.path())) == fields(find_model(name))) << name;
  };
  expect_preset("DeepSeek_V3",
                R"({"model_type": "deepseek_v3", "hidden_size": 7168, "moe_intermediate_size": 2048,
      "intermediate_size": 18432, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "n_group": 8,
      "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "num_hidden_layers": 61,
      "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})");
  expect_preset("gpt-oss-20b", R"({"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880,
      "num_local_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 24, "swiglu_limit": 7,
      "time_step_limit": [0.0, Infinity], "quantization_config": {"quant_method": "mxfp4"}})");
  expect_preset("olmoe-1b-7b", R"({"model_type": "olmoe", "hidden_size": 2048, "intermediate_size": 1024,
      "num_experts": 64, "num_experts_per_tok": 8, "num_hidden_layers": 16, "quantization_config": null})");
  expect_preset("llama-4-scout", R"({"model_type": "llama4", "text_config": {"hidden_size": 5120,
      "intermediate_size": 8192, "num_local_experts": 16, "num_experts_per_tok": 1, "num_hidden_layers": 48}})");
  EXPECT_REFUSED(find_model("qwen3-30b"), "qwen3-30b-a3b");
}

TEST(CheckpointVectors, LoadInTheirOwnSchemes) {
  SKIP_WITHOUT_VECTORS();
  const std::map<std::string, std::string> schemes{{"qwen3_moe_fp8_block", "fp8_block"},
                                                   {"deepseek_v3_fp8_ue8m0", "fp8_block"},
                                                   {"mixtral_fp8_static", "fp8_tensor"},
                                                   {"gpt_oss_mxfp4", "mxfp4_a16"},
                                                   {"deepseek_v4_fp4", "mxfp4_a8"},
                                                   {"qwen3_moe_modelopt_nvfp4", "nvfp4"},
                                                   {"qwen3_moe_quark_mxfp4", "mxfp4"},
                                                   {"qwen3_moe_ct_nvfp4", "nvfp4"},
                                                   {"qwen3_moe_ct_int8", "int8"},
                                                   {"deepseek_v4_hash", "bf16"},
                                                   {"gpt_oss", "bf16"}};
  for (const auto& [name, scheme] : schemes) {
    SCOPED_TRACE(name);
    const fs::path path = testing::vectors_dir() / "checkpoints" / name;
    const Problem layer = load_checkpoint_case(path).problem;
    EXPECT_EQ(to_params(layer).text("scheme"), scheme);
    EXPECT_EQ(model_from_config(path).scheme, scheme);
    EXPECT_EQ(layer.find("x"), read_safetensors(path / kExpectedFile).tensors.at("hidden_states"));
    EXPECT_EQ(static_cast<bool>(layer.find("act_scale")), scheme == "nvfp4" || scheme == "fp8_tensor");
    EXPECT_EQ(types_of(layer.experts->expert(0)), layer.experts->types());
  }
}

TEST(CheckpointVectors, FuseAnFp8SharedExpertAsMxfp4) {
  SKIP_WITHOUT_VECTORS();
  const fs::path path = testing::vectors_dir() / "checkpoints/deepseek_v4_fp4";
  const auto shared_values = [&](bool fused) {
    const Problem layer = load_checkpoint_case(path, {.fuse_shared = fused}).problem;
    EXPECT_EQ(to_params(layer).text("shared_scheme"), fused ? "mxfp4_a8" : "fp8_block");
    return to_floats(dequantize(load_expert(layer_spec(layer), layer, kSharedExpert).w2));
  };
  const std::vector<float> fp8 = shared_values(false);
  const std::vector<float> fp4 = shared_values(true);
  const auto dot = [](const auto& a, const auto& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  EXPECT_NEAR(dot(fp8, fp4) / dot(fp8, fp8), 1, 0.05);
  EXPECT_TRUE(load_checkpoint_case(path, {.tp = {2, 1}, .ep = {2, 1}, .fuse_shared = true})
                  .problem.find("shared_w13"));
}

}  // namespace
}  // namespace moecheck
