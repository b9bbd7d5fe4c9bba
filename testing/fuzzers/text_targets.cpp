// What users type: case lines, suites, profiles and config.json.
#include <algorithm>
#include <cmath>

#include "cases/checkpoints/model_config.h"
#include "cases/files/json.h"
#include "cases/suite.h"
#include "reference/layer/named_profiles.h"
#include "testing/fuzzers/target.h"

namespace moecheck {
namespace {

constexpr double kMostFuzzedProducts = 1e6;
constexpr double kMostFuzzedBytes = 2e5;

void fuzz_case_line(std::string_view input) {
  const std::optional<CaseLine> line = unless_refused([&] { return parse_case_line(input); });
  if (!line) return;
  require(parse_case_line(to_string(*line)) == *line, "the canonical line parses back");
  const CaseCost cost = estimate_cost(*line);
  require(std::isfinite(cost.products + cost.weight_bytes + cost.token_bytes), "its cost is finite");
  unless_refused([&] { return round_up_sizes(*line, {128, 96, 4, 3}); });
  if (cost.products > kMostFuzzedProducts || cost.weight_bytes + cost.token_bytes > kMostFuzzedBytes) return;
  // A line that parses must also generate and run, or be refused.
  unless_refused([&] { return run_op(generate(*line).problem, {}); });
}

Seeds case_line_seeds() {
  Seeds seeds{"Qwen3_30B-a3b\tFP8-Block  tokens=1\r\n", "deepseek-v3 tp=8 tp_rank=7 ep=4 routing=kimi-k2"};
  for (const char* suite : {"smoke", "bringup", "large"}) {
    for (const CaseLine& line : load_suite(suite).cases()) seeds.push_back(to_string(line));
  }
  // Small enough to run.
  for (const std::string& scheme : scheme_names()) {
    for (const char* keys :
         {"op=layout layout=aiter experts=1 intermediate=128", "op=gemm intermediate=32 tokens=2",
          "op=quantize tokens=2", "data=lattice route=logits experts=2 top_k=2 intermediate=32 tokens=2",
          "shared=fused route=router experts=1 top_k=1 intermediate=32 tokens=2",
          "tp=2 ep=2 data=lattice_codes experts=2 top_k=2 intermediate=256 tokens=2"}) {
      seeds.push_back(fmt::format("{} hidden=128 {}", scheme, keys));
    }
  }
  seeds.insert(seeds.end(), {"op=route routing=deepseek-v3 experts=32 tokens=2", "op=activation tokens=2"});
  return seeds;
}

void fuzz_suite(std::string_view input) {
  const std::optional<Suite> suite = unless_refused([&] { return parse_suite(input, "suite"); });
  require(!suite || !suite->cases().empty(), "a suite has cases");
}

// Small ones, since each of a suite's lines costs a whole parse.
Seeds suite_seeds() {
  Seeds seeds = stored_samples("suite");
  const std::string plain = R"({"format": 1, "cases": ["bf16"]})";
  std::string utf16 = "\xFF\xFE";
  for (const char letter : plain) utf16 += {letter, '\0'};
  seeds.insert(seeds.end(),
               {plain, utf16, R"({"format": 1, "cases": [["int8", {"tokens": [1, 2.5, NaN, true]}]]})",
                "\xEF\xBB\xBF{/* a */ \"format\": 1, // b\r\n \"ladder\": true, # c\n"
                "\"groups\": [{\"name\": \"\\u00e9\", \"cases\": [[[\"fp16\", \"nvfp4\"]],],},],}"});
  return seeds;
}

const std::vector<Problem>& small_layers() {
  static const std::vector<Problem> layers = [] {
    std::vector<Problem> all;
    for (const char* scheme : {"bf16", "fp8_channel", "mxfp4", "nvfp4", "int8"}) {
      const std::string line = fmt::format("{} experts=2 top_k=1 hidden=32 intermediate=32 tokens=1", scheme);
      const Problem problem = generate(parse_case_line(line)).problem;
      all.push_back(make_problem(problem.op, all_tensors(problem)));
    }
    return all;
  }();
  return layers;
}

// A profile that is accepted also runs, which is where its numbers could overflow.
void fuzz_profile(std::string_view input) {
  const std::optional<Params> fields = unless_refused([&] { return params_from_json_text(input); });
  if (!fields) return;
  if (const std::optional<Profile> profile = unless_refused([&] { return profile_from_params(*fields); })) {
    const Params written = to_params(*profile);
    require(to_params(profile_from_params(params_from_json_text(to_json_text(written)))) == written,
            "a written profile reads back");
  }
  const Problem& layer = small_layers()[input.size() % small_layers().size()];
  unless_refused([&] {
    const Profile profile = declared_profile(*fields, layer);
    return is_complete(profile, layer) ? run_op(layer, profile) : TensorMap();
  });
}

Seeds profile_seeds() {
  Seeds seeds = stored_samples("profile");
  seeds.emplace_back(R"({"gemm1": {"unit": "exact", "splits": 2}, "round": ["gemm1", "act"], "name": null})");
  for (const NamedProfileInfo& info : named_profiles()) {
    seeds.push_back(to_json_text(Params{{"name", info.name}}));
    for (const Problem& layer : small_layers()) {
      if (const auto profile = named_profile(info.name, layer))
        seeds.push_back(to_json_text(to_params(*profile)));
    }
  }
  return seeds;
}

void fuzz_config(std::string_view input) {
  const std::optional<ModelConfig> config = unless_refused([&] { return read_model_config(as_file(input)); });
  if (!config) return;
  unless_refused([&] { return config->formats(config->layers.choose(1)); });
  unless_refused([&] { return case_line_for(model_from_config(as_file(input))); });
}

// Each family, with each way of stating a quantization.
Seeds config_seeds() {
  constexpr std::string_view kSizes =
      R"("hidden_size": 256, "intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2,
         "num_hidden_layers": 4, "first_k_dense_replace": 1, "mlp_only_layers": [0], "x": Infinity)";
  constexpr auto kFamilies = std::to_array<std::string_view>({
      R"("mixtral")",
      R"("gpt_oss", "swiglu_limit": 7, "moe_layers": [1])",
      R"("qwen3_moe", "moe_intermediate_size": 128)",
      R"("qwen3_next", "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128)",
      R"("deepseek_v3", "moe_intermediate_size": 128, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5)",
      R"("deepseek_v4", "moe_intermediate_size": 128, "mlp_layer_types": ["hash_moe", "moe"])",
  });
  constexpr auto kQuantizations = std::to_array<std::string_view>({
      "null",
      R"({"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["re:.*gate$", "lm_*"]})",
      R"({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": {"quant_algo": "NVFP4"}}})",
      R"({"quant_method": "compressed-tensors", "config_groups": {"g": {"input_activations": null,
          "weights": {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}}}})",
      R"({"quant_method": "quark", "global_quant_config": {"input_tensors": null, "weight":
          {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}}})",
  });
  Seeds seeds;
  for (const std::string_view family : kFamilies) {
    for (const std::string_view quantization : kQuantizations) {
      seeds.push_back(fmt::format(R"({{"model_type": {}, {}, "quantization_config": {}}})", family, kSizes,
                                  quantization));
    }
  }
  seeds.push_back(fmt::format(R"({{"model_type": "llama4", "text_config": {{{}}}}})", kSizes));
  return seeds;
}

}  // namespace

std::vector<FuzzTarget> text_targets() {
  return {{"case_line", fuzz_case_line, case_line_seeds},
          {"suite", fuzz_suite, suite_seeds},
          {"profile", fuzz_profile, profile_seeds},
          {"config", fuzz_config, config_seeds}};
}

}  // namespace moecheck
