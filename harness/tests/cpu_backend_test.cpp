// The backend `cpu` shares no code with the reference, so their agreement tests both.
#include <gmock/gmock.h>

#include <cmath>

#include "cases/generate/case_line.h"
#include "harness/backend/worker_client.h"
#include "harness/verdicts/bound/bounded.h"
#include "harness/verdicts/routing/valid_set.h"
#include "reference/formats/convert.h"
#include "reference/layer/layer.h"
#include "reference/routing/named_routers.h"

namespace moecheck {
namespace {

using ::testing::HasSubstr;

std::vector<std::string> all_schemes() {
  std::vector<std::string> schemes = scheme_names();
  schemes.insert(schemes.end(),
                 {"fp8_tensor scales=static", "fp8_tensor_fnuz", "fp8_channel_fnuz", "fp8_block_fnuz",
                  "fp8_block dtype=fp16", "int4_a16 dtype=fp16 group_size=32 zero_points=true",
                  "fp8_tensor split_scales=true", "nvfp4 split_scales=true"});
  return schemes;
}

double relative_distance(const Tensor& actual, const Tensor& expected) {
  const std::vector<float> a = to_floats(actual);
  const std::vector<float> b = to_floats(expected);
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < b.size(); ++i) {
    error += std::pow(a.at(i) - b[i], 2);
    norm += std::pow(b[i], 2);
  }
  return std::sqrt(error / norm);
}

class CpuBackend : public ::testing::Test {
 protected:
  struct Run {
    Case test;
    Profile profile;
    TensorMap outputs;
  };

  // With every stage that the backend offers.
  Run run(const std::string& line) {
    const Case test = generate(parse_case_line(line));
    const Acceptance accepted = backend_.accept(test, "");
    const RunResult result = backend_.run(test, "", {.stages = accepted.stages});
    if (!result.ok()) throw std::runtime_error(line + ": " + result.message());
    return {test, profile_from_params(accepted.profile), result.outputs};
  }

  void expect_layer_passes(const std::string& line) {
    SCOPED_TRACE(line);
    const auto [test, profile, outputs] = run(line);
    const LayerSpec& spec = layer_spec(test.problem);
    Routing routing = layer_routing(spec, test.problem);
    if (spec.router) {
      EXPECT_EQ(judge_routing(test.problem, *spec.router, outputs, profile).outcome.message(), "");
      routing = {outputs.at("topk_ids"), outputs.at("topk_weights")};
    }
    const Judgement judgement = judge_bounded({test, outputs, profile, routing});
    EXPECT_EQ(judgement.status(), Status::Pass) << judgement.outcome.message();

    // The same rounding points leave only rare last-bit flips, far below one bf16 step on average.
    const TensorMap expected = run_layer(
        test.problem, profile, {.routing = routing, .stages = {"gemm1", "act", "gemm2", "weighted"}});
    for (const auto& [name, tensor] : expected) {
      EXPECT_LT(relative_distance(outputs.at(name), tensor), 0x1p-9) << name;
    }
  }

  WorkerClient backend_{locate_backend("cpu"), std::make_shared<WeightCache>()};
};

TEST_F(CpuBackend, ComputesEveryScheme) {
  for (const std::string& scheme : all_schemes())
    expect_layer_passes("tokens=9 row_padding=8 scheme=" + scheme);
}

TEST_F(CpuBackend, ComputesEveryLayerOption) {
  for (const char* scheme : {"bf16", "fp8_tensor"}) {
    for (const char* options :
         {"expert_bias=true weight_on=gemm1", "weight_on=input ep=2 ep_rank=1",
          "unsummed=true load=no_expert", "ids=int64 load=repeated",
          "shared=gated shared_scheme=bf16 shared_intermediate=64", "shared=separate",
          "shared=fused ep=2 ep_rank=1 weight_on=input", "tp=2 tp_rank=1 expert_bias=true",
          "gated=false activation=relu2", "alpha=1.702 beta=1 limit=7", "route=logits",
          "route=router router_bias=true", "hidden=72 intermediate=40 tokens=300 load=one"}) {
      expect_layer_passes(std::string("scheme=") + scheme + " " + options);
    }
  }
}

TEST_F(CpuBackend, RoutesAsEveryNamedRouter) {
  for (const NamedRouter& named : named_routers()) {
    for (const char* data : {"logits=normal row_padding=3", "logits=ties nan_rows=2", "route=router"}) {
      const std::string line = "op=route experts=64 routing=" + std::string(named.name) + " " + data;
      const auto [test, profile, outputs] = run(line);
      const Router router = router_of(test.problem).value();
      EXPECT_EQ(judge_routing(test.problem, router, outputs, profile).outcome.message(), "") << line;
    }
  }
}

TEST_F(CpuBackend, QuantizesBitForBitAsItDeclares) {
  for (const std::string& scheme : all_schemes()) {
    if (scheme.find("split_scales") != std::string::npos) continue;
    if (!parse_case_line("scheme=" + scheme).scheme.activations.scaled()) continue;
    for (const char* data : {"dense", "ties", "zeros", "tiny", "wide"}) {
      const std::string line = "op=quantize scheme=" + scheme + " data=" + data;
      const auto [test, profile, outputs] = run(line);
      EXPECT_TRUE(outputs == run_op(test.problem, profile)) << line;
    }
  }
}

TEST_F(CpuBackend, MultipliesAndActivates) {
  for (const std::string& scheme : all_schemes()) {
    if (scheme.find("scales=") != std::string::npos) continue;
    const auto [test, profile, outputs] = run("op=gemm scheme=" + scheme);
    EXPECT_LT(relative_distance(outputs.at("out"), run_op(test.problem, profile).at("out")), 1e-6) << scheme;
  }
  for (const std::string_view name : kActivationNames.names) {
    const auto [test, profile, outputs] = run("op=activation limit=3 activation=" + std::string(name));
    EXPECT_LT(relative_distance(outputs.at("out"), run_op(test.problem, profile).at("out")), 0x1p-12) << name;
  }
}

TEST_F(CpuBackend, TakesNoTokensAndRefusesTooMany) {
  EXPECT_EQ(run("tokens=0 scheme=fp8_tensor route=router shared=gated").outputs.at("out").dim(0), 0);
  Case test = generate(parse_case_line("tokens=5"));
  layer_spec(test.problem).capacity = 4;
  EXPECT_THAT(backend_.run(test, "", {}).message(), HasSubstr("more than the capacity of 4"));
}

TEST_F(CpuBackend, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Run first = run("tokens=37 scheme=fp8_block route=router");
  for (const char* threads : {"OMP_NUM_THREADS=1", "OMP_NUM_THREADS=3"}) {
    WorkerClient other(locate_backend("cpu"), std::make_shared<WeightCache>(), {.environment = {threads}});
    EXPECT_TRUE(other.run(first.test, "", {}).outputs.at("out") == first.outputs.at("out"));
  }
}

}  // namespace
}  // namespace moecheck
