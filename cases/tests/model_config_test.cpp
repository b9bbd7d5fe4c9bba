// What `--model config.json` gives. Layers are compared as case lines, which is what gets checked.

#include <map>

#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "cases/generate/case_line.h"
#include "reference/ops/ops.h"
#include "testing/errors.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::Not;

const std::string kQwenNext = R"("model_type": "qwen3_next", "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128)";
const std::string kV3 =
    R"("model_type": "deepseek_v3", "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 2.5, "first_k_dense_replace": 1)";
const std::string kV4 = R"("model_type": "deepseek_v4", "moe_intermediate_size": 128)";
const std::string kMixtral = R"("model_type": "mixtral", "intermediate_size": 128)";
const std::string kGptOss = R"("model_type": "gpt_oss", "intermediate_size": 128)";
const std::string kBlockFp8 = R"("quant_method": "fp8", "weight_block_size": [128, 128])";

// The rest of a compressed-tensors group.
const std::string kRowFp8 = R"("weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": true})";
const std::string kRowInt8 = R"("weights": {"type": "int", "num_bits": 8, "strategy": "channel"},
    "input_activations": {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": true})";
const std::string kInt3 =
    R"("weights": {"type": "int", "num_bits": 3, "strategy": "group", "group_size": 32})";

// "nvfp4 + bf16": the routed experts' format, and the shared expert's where it differs.
std::string formats_of(const CaseLine& line) {
  std::string words(line.scheme.name);
  if (line.scheme.weights.zero_point) words += fmt::format("/{}", line.scheme.weights.block_cols);
  if (line.zero_points) words += " zeros";
  if (line.static_scales && line.scheme.name != "nvfp4") words += " static";
  return line.shared_scheme.empty() ? words : words + " + " + line.shared_scheme;
}

std::string json_string(const std::string& text) { return to_json_text(Json(text)); }

// Sets an environment variable for as long as it lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

class Config : public ::testing::Test {
 protected:
  CaseLine line(const std::string& keys) const {
    write_file_atomically(folder / "config.json", R"({"hidden_size": 256, "num_experts": 12,
        "num_experts_per_tok": 2, "num_hidden_layers": 4, )" +
                                                      keys + "}");
    return case_line_for(model_from_config(folder.path()));
  }

  CaseLine quantized(const std::string& quantization, const std::string& family = kQwenNext) const {
    return line(family + R"(, "quantization_config": {)" + quantization + "}");
  }

  std::string formats(const std::string& quantization, const std::string& family = kQwenNext) const {
    return formats_of(quantized(quantization, family));
  }

  // Each group is a target and the rest of it.
  std::string targeted(const std::vector<std::pair<std::string, std::string>>& groups,
                       const std::string& more = "", const std::string& family = kQwenNext) const {
    std::vector<std::string> members;
    members.reserve(groups.size());
    for (const auto& [target, rest] : groups)
      members.push_back(
          fmt::format(R"("g{}": {{"targets": [{}], {}}})", members.size(), json_string(target), rest));
    return formats(R"("quant_method": "compressed-tensors", "config_groups": {)" + join(members) + "}" + more,
                   family);
  }

  std::string ignoring(const std::string& entry, const std::string& family = kQwenNext) const {
    return targeted({{"Linear", kRowFp8}}, R"(, "ignore": [)" + json_string(entry) + "]", family);
  }

  testing::TemporaryFolder folder;
};

TEST_F(Config, GivesEachExpertTheGroupThatTargetsIt) {
  EXPECT_EQ(targeted({{"re:.*self_attn.*", kRowFp8}, {"re:.*mlp.experts.*", kRowInt8}}), "int8 + bf16");
  EXPECT_EQ(targeted({{"Linear", kRowFp8}, {"re:.*shared_expert.*", kRowInt8}}), "fp8_channel + int8");
  EXPECT_EQ(targeted({{"re:.*self_attn.*", kInt3}, {"Embedding", kInt3}, {"Linear", kRowFp8}}),
            "fp8_channel");
  EXPECT_EQ(targeted({{"re:.*self_attn.*", kRowFp8}}), "bf16");
  EXPECT_EQ(targeted({{"re:.*ffn.*(gate|up|down)_proj$", kRowFp8}}, "", kV4), "fp8_channel");
  EXPECT_REFUSED(targeted({{"Linear", kInt3}}), "the num_bits '3' is not supported");
  EXPECT_REFUSED(targeted({{"re:.*mlp.*", kRowFp8}, {"re:.*experts.*", kRowInt8}}), "two formats");
  EXPECT_REFUSED(targeted({{"Qwen3NextMLP", kRowFp8}}), "the class 'Qwen3NextMLP'");
}

TEST_F(Config, ReadsEachProducersListOfIgnoredModules) {
  EXPECT_EQ(ignoring("re:.*mlp.*"), "bf16");
  EXPECT_EQ(ignoring("re:.*mlp.gate$"), "fp8_channel");
  for (const char* entry : {"shared_expert", "model.layers.0.mlp.shared_expert",
                            "model.layers.*.mlp.shared_expert", ".*shared_expert.*", "*.shared_expert.*"}) {
    EXPECT_EQ(formats(kBlockFp8 + R"(, "modules_to_not_convert": ["gate", )" + json_string(entry) + "]"),
              "fp8_block + bf16")
        << entry;
  }
  EXPECT_EQ(formats(kBlockFp8 + R"(, "ignored_layers": ["model.layers.0.mlp.shared_expert_gate"])"),
            "fp8_block");
  EXPECT_EQ(formats(R"("quant_algo": "NVFP4", "ignore": ["model.layers.1.mlp.shared_experts*"])", kV3),
            "nvfp4 + bf16");
  EXPECT_EQ(
      formats(R"("quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": ["shared"])"),
      "int4_a16/64 zeros + bf16");
  EXPECT_EQ(formats(R"("quant_method": "gptq", "bits": 4, "group_size": 128,
      "dynamic": {"-:.*shared_expert.*": {}, "+:.*experts.*": {"group_size": 32}})"),
            "int4_a16/32 + bf16");
  EXPECT_REFUSED(formats(kBlockFp8 + R"(, "ignored_layers": [3])"), "'ignored_layers' must list names");
}

TEST_F(Config, TakesQuarksGlobsOnlyForTheModulesThatTheyMatch) {
  const auto side = [](const char* granularity) {
    return fmt::format(R"({{"weight": {{"dtype": "fp8_e4m3", "qscheme": "{0}"}},
        "input_tensors": {{"dtype": "fp8_e4m3", "qscheme": "{0}", "is_dynamic": true}}}})",
                       granularity);
  };
  const auto with_glob = [&](const char* glob, const char* more = "") {
    return formats(fmt::format(R"("quant_method": "quark", "global_quant_config": {},
        "layer_quant_config": {{"{}": {}}}{})",
                               side("per_tensor"), glob, side("per_channel"), more));
  };
  EXPECT_EQ(with_glob("*shared_expert*"), "fp8_tensor + fp8_channel");
  EXPECT_EQ(with_glob("*q_proj"), "fp8_tensor");
  EXPECT_EQ(with_glob("*mlp.experts*", R"(, "exclude": ["*shared_expert*"])"), "fp8_channel + bf16");
  EXPECT_REFUSED(with_glob("*q_proj", R"(, "algo_config": [{"name": "rotation"}])"),
                 "algo_config 'rotation'");
}

TEST_F(Config, MatchesPatternsAsPythonDoes) {
  for (const char* pattern :
       {R"(re:model\.layers\.[0-9]{1,2}\.mlp\.shared_expert\.)", R"(re:.*\.\d+\.mlp\.shared)",
        R"(re:.*?(?:shared)_\w+\.)", R"(re:(?!.*\.experts\.))", R"(re:.*(?<=shared_)expert\b)",
        "re:(?i).*SHARED", "re:(?P<any>.*)shared"}) {
    EXPECT_EQ(ignoring(pattern), "fp8_channel + bf16") << pattern;
  }
  EXPECT_EQ(ignoring("re:" + std::string(600, 'x') + "|.*shared"), "fp8_channel + bf16");
  // Only the start is anchored, in every alternative, and a brace that is no repeat stands for itself.
  for (const char* pattern :
       {"re:shared_expert", "re:x|shared_expert", "re:.*shared{", R"(re:.*layers\.\d{2}\.)"})
    EXPECT_EQ(ignoring(pattern), "fp8_channel") << pattern;
}

TEST_F(Config, RefusesPatternsThatItCannotMatchAsPythonDoes) {
  for (const std::string pattern :
       {"(shared", "*shared", "[z-a]", "a)|(b", ".*s{,2}hared", ".*s{1, 2}hared", "[[:alpha:]]",
        R"(.*\Qshared)", "(?<name>.*)", "(*ANY).*", ".*(?i)SHARED", "(.*)*(.*)*\\d{9}"}) {
    EXPECT_REFUSED(ignoring("re:" + pattern),
                   "the pattern '" + pattern + "' cannot be matched as Python would");
  }
  EXPECT_REFUSED(formats(kBlockFp8 + R"(, "modules_to_not_convert": ["mlp.(shared"])"), "cannot be matched");
}

TEST_F(Config, RefusesPatternsWhoseMeaningIsUnclear) {
  EXPECT_REFUSED(ignoring("*shared_expert*"), "only as a regular expression after 're:'");
  EXPECT_EQ(ignoring("*lm_head"), "fp8_channel");
  EXPECT_REFUSED(ignoring("re:.*mlp.*", kMixtral), "only one of the two names");
  EXPECT_REFUSED(ignoring("re:(?!.*mlp.experts)", kMixtral), "does not say which is its name");
  EXPECT_EQ(ignoring("re:(?!.*block_sparse_moe.experts)", kMixtral), "fp8_channel");
  EXPECT_EQ(ignoring("re:.*mlp.experts.*", kMixtral), "bf16");
  EXPECT_REFUSED(formats(kBlockFp8 + R"(, "ignored_layers": ["mlp"])", kMixtral),
                 "unclear whether 'mlp' means");
  EXPECT_REFUSED(ignoring("re:(?!model)", kV4), "does not say which is its name");
}

TEST_F(Config, RefusesExpertsInSeveralFormats) {
  EXPECT_REFUSED(ignoring("model.layers.0.mlp.experts.11.up_proj"),
                 "'model.layers.0.mlp.experts.11.up_proj' in 16 bits");
  EXPECT_REFUSED(ignoring("re:.*shared_expert.down_proj"), "needs one format");
  EXPECT_REFUSED(formats(R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {
      "model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}, "model.layers.0.mlp.shared_expert": {"quant_algo": "FP8"}})"),
                 "routed experts in nvfp4 and its shared expert in fp8_tensor scales=static");
}

TEST_F(Config, StandsForItsFirstLayerWithQuantizedExperts) {
  EXPECT_EQ(ignoring(R"(re:model\.layers\.0\.|.*\.1\.mlp\.shared)"), "fp8_channel + bf16");
  EXPECT_EQ(line(kV4).bias, BiasData::Small);
  const CaseLine hashed = line(kV4 + R"(, "num_hash_layers": 4, "vocab_size": 50)");
  EXPECT_EQ(hashed.vocabulary, 50);
  EXPECT_EQ(hashed.bias, BiasData::None);
}

TEST_F(Config, KeepsStaticScalesAndItsDtype) {
  EXPECT_EQ(formats(R"("quant_method": "fp8", "activation_scheme": "static")"), "fp8_tensor static");
  EXPECT_EQ(formats(R"("quant_method": "fp8", "activation_scheme": "dynamic")"), "fp8_tensor");
  EXPECT_EQ(formats(R"("quant_method": "modelopt", "quant_algo": "FP8")"), "fp8_tensor static");
  const CaseLine half = quantized(kBlockFp8 + R"(, "ignored_layers": ["shared_expert"])",
                                  kQwenNext + R"(, "dtype": "float16")");
  EXPECT_EQ(half.scheme.dtype, &kFp16);
  EXPECT_EQ(half.shared_scheme, "fp16");
  EXPECT_REFUSED(line(kMixtral + R"(, "torch_dtype": "float32")"), "'dtype' is float32");
}

TEST_F(Config, PairsAnyWeightsWithAnyActivations) {
  EXPECT_EQ(targeted({{"Linear", R"("weights": {"type": "float", "num_bits": 8, "strategy": "channel"})"}}),
            "fp8_channel_a16");

  EXPECT_EQ(formats(R"("quant_algo": "NVFP4", "config_groups": {"a": {"weights": {"num_bits": 4}}})"),
            "nvfp4_a16");
  EXPECT_EQ(formats(R"("quant_algo": "W4A16_NVFP4")"), "nvfp4_a16");
}

TEST_F(Config, RefusesActivationsThatNoSchemeHas) {
  const std::string w4a4 =
      R"("weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128},
      "input_activations": {"type": "int", "num_bits": 4, "strategy": "token", "dynamic": true})";
  EXPECT_REFUSED(formats(kBlockFp8 + R"(, "activation_scheme": "static")"),
                 "fp8_block weights with static scales");
  EXPECT_REFUSED(targeted({{"Linear", w4a4}}), "no scheme has its");
  EXPECT_REFUSED(targeted({{"Linear", w4a4}}), "this case line: \"bf16 experts=12 top_k=2 hidden=256");
}

TEST_F(Config, TellsFp4ExpertsFromTheFp8LinearsBesideThem) {
  const std::string fp4 = kV4 + R"(, "expert_dtype": "fp4")";
  EXPECT_EQ(formats(kBlockFp8, fp4), "mxfp4_a8 + fp8_block");
  EXPECT_EQ(formats(kBlockFp8 + R"(, "moe_quant_algo": "NVFP4", "ignore": ["*.shared_experts.*"])", fp4),
            "nvfp4 + fp8_block");
  EXPECT_EQ(formats(kBlockFp8, kV4 + R"(, "expert_dtype": "fp8")"), "fp8_block");
  EXPECT_REFUSED(formats(kBlockFp8, kV4), "'expert_dtype' leaves open");
  EXPECT_REFUSED(line(fp4), "'expert_dtype' leaves open");
  EXPECT_REFUSED(formats(kBlockFp8 + R"(, "expert_dtype": "int4")"), "expert_dtype 'int4'");
  EXPECT_REFUSED(formats(kBlockFp8 + R"(, "moe_quant_algo": "W4A8_AWQ")"), "'W4A8_AWQ'");
}

TEST_F(Config, RefusesFilesThatDisagreeAboutTheQuantization) {
  write_file_atomically(folder / "quantize_config.json", "{}");
  EXPECT_REFUSED(line(kMixtral), "quantize_config.json");
  write_file_atomically(folder / "hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})");
  EXPECT_EQ(formats_of(line(kMixtral)), "nvfp4");
  EXPECT_REFUSED(formats(kBlockFp8), "but hf_quant_config.json has it in nvfp4");
}

TEST_F(Config, ReadsTheKeysThatChangeTheArithmetic) {
  EXPECT_EQ(line(kGptOss + R"(, "swiglu_alpha": 1.5, "swiglu_limit": 3)").activation,
            (Activation{.alpha = 1.5F, .beta = 1, .limit = 3.0F}));
  EXPECT_EQ(line(kV3 + R"(, "n_shared_experts": null)").shared, SharedExpert::None);
  EXPECT_EQ(line(kV3 + R"(, "n_shared_experts": 2)").shared_intermediate, 256);
  EXPECT_EQ(line(kV3 + R"(, "norm_topk_prob": null)").router.post, Normalization::None);
}

TEST_F(Config, RefusesKeysThatItsFamilyDoesNotHave) {
  for (const auto& [family, key, value] : std::vector<std::array<std::string, 3>>{
           {kV3, "swiglu_limit", "10"},
           {kV3, "swiglu_alpha", "1.702"},
           {kV3, "mlp_bias", "true"},
           {kV3, "n_routed_experts", "16"},
           {kV3, "moe_latent_size", "64"},
           {kV3, "zero_expert_num", "4"},
           {kV3, "swiglu_limits", "[0, 7]"},
           {kV3, "per_layer_config", R"({"1": {"hidden_act": "gelu"}})"},
           {kV3, "compression_config", R"({"format": "float-quantized"})"},
           {kV4, "n_shared_experts", "2"},
           {kV4, "norm_topk_prob", "false"},
           {kV4, "n_group", "4"},
           {kV4, "swiglu_limit", "null"},
           {kQwenNext, "scoring_func", R"("sigmoid")"},
           {kQwenNext, "routed_scaling_factor", "2"},
           {kQwenNext, "moe_renormalize", "false"},
           {kQwenNext, "norm_topk_prob", "[false]"},
           {kMixtral, "shared_expert_intermediate_size", "64"},
           {kMixtral, "router_logit_softcapping", "30"},
           {kGptOss, "hidden_act", R"("gelu")"}}) {
    EXPECT_REFUSED(line(fmt::format(R"({}, "{}": {})", family, key, value)), "'" + key + "'");
  }
  EXPECT_REFUSED(formats(kBlockFp8 + R"(, "store_dtype": "mxfp4")"), "'store_dtype'");
  EXPECT_REFUSED(formats(R"("quant_algo": "NVFP4", "group_size": 32)"), "group_size '32'");
  EXPECT_REFUSED(targeted({{"Linear", kRowFp8}}, R"(, "transform_config": {"u": {}})"), "'transform_config'");
  EXPECT_REFUSED(targeted({{"Linear", kRowFp8 + R"(, "output_activations": {"num_bits": 8})"}}),
                 "'output_activations'");
  EXPECT_EQ(line(kMixtral +
                 R"(, "router_aux_loss_coef": 0.1, "attention_bias": true, "index_topk": 64, "n_group": 1,
      "routed_scaling_factor": 1.0, "moe_latent_size": null, "rope_scaling": {"factor": 2},
      "per_layer_config": {"1": {"head_dim": 64}})"),
            line(kMixtral));
}

TEST_F(Config, ChoosesAFamilysRowByItsKeys) {
  const std::string cohere = R"("model_type": "cohere2_moe", "intermediate_size": 128)";
  EXPECT_EQ(line(cohere).router.post, Normalization::Softmax);
  EXPECT_EQ(line(cohere + R"(, "expert_selection_fn": "sigmoid")").router.score, Score::Sigmoid);
  EXPECT_REFUSED(line(cohere + R"(, "num_shared_experts": 1)"), "needs a weight on the shared expert");
  EXPECT_REFUSED(line(R"("model_type": "kolibri1", "norm_topk_prob": true)"), "needs a router that");
}

TEST_F(Config, ReadsNestedKeysAndListsByLayer) {
  const std::string dbrx = R"("model_type": "dbrx", "ffn_config": {"ffn_hidden_size": 64, "moe_top_k": 3)";
  const auto read = [&](const std::string& keys) {
    write_file_atomically(folder / "config.json",
                          R"({"d_model": 128, "n_layers": 2, )" + keys + R"(, "moe_num_experts": 4}})");
    return case_line_for(model_from_config(folder.path()));
  };
  EXPECT_EQ(read(dbrx), parse_case_line("bf16 experts=4 top_k=3 hidden=128 intermediate=64"));
  EXPECT_EQ(read(dbrx + R"(, "moe_normalize_expert_weights": null)").router.post, Normalization::None);
  EXPECT_REFUSED(read(dbrx + R"(, "novel": 1)"), "'ffn_config.novel' is not understood");
  const std::string hunyuan = R"("model_type": "hunyuan_v1_moe", "intermediate_size": 128, "moe_topk": )";
  EXPECT_EQ(line(hunyuan + "[2, 2, 2, 2]").top_k(), 2);
  EXPECT_REFUSED(line(hunyuan + "[2, 2, 1, 2]"), "'moe_topk' differs between layers");
}

TEST_F(Config, TakesTheClampOfItsLayer) {
  const std::string step = R"("model_type": "step3p5", "moe_intermediate_size": 128, "share_expert_dim": 128,
      "swiglu_limits": [0, 0, 7, 7], "swiglu_limits_shared": [0, 0, 7, 16], "moe_layers_enum": )";
  EXPECT_EQ(line(step + R"("1,2,3")").activation, Activation{});
  EXPECT_EQ(line(step + R"("2,3")").activation,
            (Activation{.kind = ActivationKind::SiluStep, .limit = 7.0F}));
  EXPECT_EQ(line(step + "[3]"), with_keys(line(step + "[2]"), "shared_limit=16"));
}

TEST_F(Config, TakesAUsersFamiliesOverItsOwn) {
  const ScopedVariable file("MOECHECK_FAMILIES", folder / "mine.json");
  EXPECT_REFUSED(line(kMixtral), "MOECHECK_FAMILIES: ");
  write_file_atomically(folder / "mine.json", R"([
      {"model_types": ["mine"], "like": "mixtral", "keys": {"routed_scaling_factor": {"names": ["gain"]}}},
      {"model_types": ["mixtral"], "keys": {"moe_kernel": "ignored"}},])");
  EXPECT_EQ(line(R"("model_type": "mine", "intermediate_size": 128, "gain": 3)"),
            with_keys(line(kMixtral), "routing.scale=3"));
  EXPECT_EQ(line(kMixtral + R"(, "moe_kernel": "fast")"), line(kMixtral));
  for (const auto& [members, cause] : std::vector<std::array<std::string, 2>>{
           {R"("blok": "moe")", "row 1: unknown member of a family 'blok'"},
           {R"("like": "nothing")", "'like' is 'nothing'"},
           {R"("block": 3)", "'block' must be a string"},
           {R"("projections": ["up", "down"])", "three names"},
           {R"("router": {"post": "sum"})", "'router' has no 'score'"},
           {R"("prefixes": ["model. "])", "has a space"},
           {R"("router": {"scale": 2})", "member of 'router' 'scale'"},
           {R"("keys": {"num_expert": {"names": ["n"]}})", "'num_expert': its value would not be read"},
           {R"("keys": {"n_group": "ignored"})", "cannot be ignored"},
           {R"("keys": {"n_group": {"only": []}})", "'only' is empty"}}) {
    write_file_atomically(folder / "mine.json", R"([{"model_types": ["mine"], )" + members + "}]");
    EXPECT_REFUSED(line(kMixtral), cause);
  }
}

TEST_F(Config, IsFoundByItsNameInTheHubCache) {
  const CaseLine expected = line(kMixtral);
  const ScopedVariable home("HF_HOME", folder.path());
  const ScopedVariable no_cache("HF_HUB_CACHE", "");
  const ScopedVariable no_older_cache("HUGGINGFACE_HUB_CACHE", "");
  EXPECT_REFUSED(model_from_config("Owner/Small"), "hf download Owner/Small --include '*.json'");
  EXPECT_REFUSED(model_from_config("Qwen/Qwen3-30B-A3B"), "did you mean the preset 'qwen3-30b-a3b'");
  const fs::path model = folder / "hub/models--Owner--Small";
  fs::create_directories(model / "snapshots/new");
  fs::copy(folder / "config.json", model / "snapshots/new");
  EXPECT_EQ(case_line_for(model_from_config("owner/small")), expected);
  fs::create_directories(model / "snapshots/old");
  EXPECT_REFUSED(model_from_config("Owner/Small"), "2 revisions of it, and none is main");
  fs::create_directories(model / "refs");
  write_file_atomically(model / "refs/main", "new");
  EXPECT_EQ(case_line_for(model_from_config("Owner/Small")), expected);
  const ScopedVariable cache("HF_HUB_CACHE", folder / "other");
  EXPECT_REFUSED(model_from_config("Owner/Small"), (folder / "other").native());
}

TEST_F(Config, SuggestsNoOtherFamily) {
  const auto without_suggestion = ::testing::ThrowsMessage<InputError>(Not(HasSubstr("did you mean")));
  for (const std::string type : {"deepseek_v5", "qwen3_mini_moe", "glm4", "mistral"})
    EXPECT_THAT([&] { line(R"("model_type": ")" + type + '"'); }, without_suggestion) << type;
  for (const char* name :
       {"kimi-k3", "glm-4.7", "glm-4.5v", "deepseek-v2", "deepseek-v4", "qwen3-vl-30b-a3b"}) {
    EXPECT_THAT([&] { find_model(name); }, without_suggestion) << name;
    EXPECT_THAT([&] { parse_case_line(name); }, without_suggestion) << name;
  }
  EXPECT_REFUSED(find_model("deepsek-v3"), "did you mean 'deepseek-v3'");
  EXPECT_REFUSED(parse_case_line("mixtarl-8x7b"), "did you mean 'mixtral-8x7b'");
}

TEST_F(Config, KeepsItsSharedSchemeOnlyWhileThatCanBe) {
  const CaseLine own = quantized(kBlockFp8 + R"(, "ignored_layers": ["shared_experts"])", kV3);
  EXPECT_EQ(formats_of(with_keys(own, "scheme=int8")), "int8 + bf16");
  EXPECT_EQ(formats_of(with_keys(own, "scheme=fp16")), "fp16");
  EXPECT_EQ(formats_of(with_keys(own, "shared=none")), "fp8_block");
  EXPECT_EQ(formats_of(with_keys(own, "shared=fused")), "fp8_block");
}

TEST(Presets, GiveDeepSeekV4ItsFp8SharedExpert) {
  for (const std::string name : {"deepseek-v4-flash", "deepseek-v4-pro"}) {
    const CaseLine line = parse_case_line(name);
    EXPECT_EQ(to_string(line), name + " mxfp4_a8 shared_scheme=fp8_block tokens=16 data=dense seed=0 v=1");
    EXPECT_EQ(parse_case_line(to_string(line)), line);
    EXPECT_EQ(formats_of(with_keys(line, "scheme=mxfp4 tokens=3")), "mxfp4 + fp8_block");
    EXPECT_EQ(formats_of(with_keys(line, "scheme=bf16")), "bf16");
    EXPECT_EQ(formats_of(with_keys(line, "shared=fused")), "mxfp4_a8");
    EXPECT_EQ(formats_of(with_keys(line, "model=gpt-oss-20b")), "mxfp4_a8");
  }
}

TEST(Presets, LeaveALineWithItsVersionAsItWas) {
  const std::string stored = "deepseek-v4-flash mxfp4_a8 tokens=16 data=dense seed=0 v=1";
  const CaseLine line = parse_case_line(stored);
  EXPECT_EQ(to_string(line), stored);
  EXPECT_EQ(with_keys(line, "scheme=mxfp4_a8"), line);
  EXPECT_EQ(to_params(generate(with_keys(line, "hidden=128 intermediate=128")).problem).text("shared_scheme"),
            "mxfp4_a8");
}

// The configurations of released models, and made-up ones, with the layers that they have.
class SharedModels : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!fs::is_directory(models)) GTEST_SKIP() << "no model configurations in " << models;
  }

  const fs::path models = testing::vectors_dir().parent_path() / "models";
};

void expect_layer(const CaseLine& line, const Params& expected) {
  Params read{{"experts", line.experts},
              {"top_k", line.top_k()},
              {"hidden", line.hidden},
              {"intermediate", line.intermediate},
              {"weight_on", kWeightOnNames.name(line.weight_on)},
              {"routing.selection_bias", line.bias != BiasData::None},
              {"routing.router_bias", line.router_bias}};
  if (line.latent > 0) read.set("latent", line.latent);
  if (line.zero_experts > 0) read.set("zero_experts", line.zero_experts);
  read.merge(to_params(line.scheme));
  read.merge(to_params(line.activation));
  read.merge(to_params(line.router), "routing.");
  if (line.shared != SharedExpert::None) {
    read.set("shared.intermediate",
             line.shared_intermediate > 0 ? line.shared_intermediate : line.intermediate);
    read.set("shared.gated", line.shared == SharedExpert::Gated);
    read.set("shared.scheme", line.shared_scheme.empty() ? read.text("scheme") : line.shared_scheme);
  }
  for (const char* optional : {"limit", "latent", "zero_experts", "shared.intermediate"})
    EXPECT_EQ(read.has(optional), expected.has(optional)) << optional;
  for (const auto& [key, value] : expected.entries()) {
    if (key == "model_type" || key == "notes" || key == "hash_layers") continue;
    ASSERT_TRUE(read.has(key)) << key;
    if (std::holds_alternative<double>(read.entries().at(key))) {
      EXPECT_EQ(static_cast<float>(read.real(key)), static_cast<float>(expected.real(key))) << key;
    } else {
      EXPECT_EQ(to_string(read.entries().at(key)), to_string(value)) << key;
    }
  }
}

TEST_F(SharedModels, AreReadRightlyOrRefusedWithTheCause) {
  const Json all = read_json_file(models / "expected.json");
  ASSERT_FALSE(members(all, "").empty());
  for (const auto& [name, expected] : members(all, "")) {
    SCOPED_TRACE(name);
    const fs::path path = models / name / "config.json";
    if (!params_from_json(expected).has("routing.scale")) {  // the file lacks what the layer needs
      EXPECT_REFUSED(model_from_config(path), "is not supported");
    } else {
      EXPECT_NO_THROW(expect_layer(case_line_for(model_from_config(path)), params_from_json(expected)));
    }
  }
}

TEST_F(SharedModels, GiveTheirFormatsInSyntheticFiles) {
  const Params all = read_params_file(models / "synthetic/expected.json");
  ASSERT_FALSE(all.empty());
  // The file says "refuse" for these until their pair of formats is a scheme.
  const std::map<std::string, std::string> pairs{{"ct-nvfp4a16", "nvfp4_a16"},
                                                 {"ct-fp8-w8a16", "fp8_channel_a16"},
                                                 {"quark-w-mxfp4-a-fp8", "mxfp4_fp8_tensor scales=static"},
                                                 {"modelopt-nvfp4-weight-only", "nvfp4_a16"},
                                                 {"w4afp8", "int4_a8"}};
  for (const auto& [name, value] : all.entries()) {
    SCOPED_TRACE(name);
    const std::string expected = pairs.contains(name) ? pairs.at(name) : to_string(value);
    EXPECT_NO_THROW(EXPECT_EQ(formats_of(case_line_for(model_from_config(models / "synthetic" / name))),
                              formats_of(parse_case_line(expected))));
  }
}

}  // namespace
}  // namespace moecheck
