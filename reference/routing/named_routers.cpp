#include "reference/routing/named_routers.h"

#include <array>

#include "reference/core/names.h"

namespace moecheck {
namespace {

constexpr float kTinyEps = 1e-20F;

constexpr Router plain(int64_t top_k, Score score, Normalization post = Normalization::None) {
  return {.top_k = top_k, .score = score, .post = post};
}

constexpr Router renormalized(int64_t top_k, Score score, float eps = 0, float scale = 1) {
  return {.top_k = top_k, .score = score, .post = Normalization::Sum, .eps = eps, .scale = scale};
}

constexpr Router grouped(Router router, int64_t kept, GroupScore group_score,
                         GroupMask mask = GroupMask::MinusInfinity) {
  router.n_group = 8;
  router.topk_group = kept;
  router.group_score = group_score;
  router.mask = mask;
  return router;
}

constexpr Router with_bf16(const Format* Router::* dtype, Router router) {
  router.*dtype = &kBf16;
  return router;
}

constexpr Router bf16_weights(const Router& router) { return with_bf16(&Router::weight_dtype, router); }

constexpr Router nan_to_zero(Router router) {
  router.zero_nonfinite_scores = true;
  return router;
}

constexpr Router kTopSoftmax = plain(8, Score::None, Normalization::Softmax);
constexpr Router kLlama4 = plain(1, Score::None, Normalization::Sigmoid);
constexpr Router kDeepSeekV2 = grouped({.top_k = 6, .scale = 16}, 3, GroupScore::Max, GroupMask::Zero);
constexpr Router kDeepSeekV3 = grouped(renormalized(8, Score::Sigmoid, kTinyEps, 2.5F), 4, GroupScore::Top2);
constexpr Router kDeepSeekV4 = renormalized(6, Score::SqrtSoftplus, kTinyEps, 1.5F);
constexpr Router kBiasedGroups = grouped(renormalized(8, Score::Sigmoid, 0, 2.5F), 4, GroupScore::Top2);

// Models are as transformers 5.17 defines them, with weights left in fp32, since rounding those to the
// layer's dtype is always legal. FlashInfer 0.6.18's follow its RoutingMethodType, in that order.
constexpr auto kRouters = std::to_array<NamedRouter>({
    {"softmax", "softmax, then the largest", plain(8, Score::Softmax)},
    {"renormalize", "softmax, the largest, divided by their sum", renormalized(8, Score::Softmax)},
    {"sigmoid", "sigmoid, then the largest", plain(8, Score::Sigmoid)},

    {"mixtral", "Mixtral: softmax, renormalized", renormalized(2, Score::Softmax)},
    {"qwen3", "Qwen3-MoE with norm_topk_prob: softmax, renormalized", renormalized(8, Score::Softmax)},
    {"gpt-oss", "gpt-oss: softmax over the largest logits", plain(4, Score::None, Normalization::Softmax),
     false, true},
    {"llama4", "Llama 4: sigmoid of the largest logit", kLlama4},
    {"deepseek-v2", "DeepSeek-V2: softmax, groups by their largest", kDeepSeekV2},
    {"deepseek-v3", "DeepSeek-V3: sigmoid with a bias, groups by their two largest", kDeepSeekV3, true},
    {"kimi-k2", "Kimi-K2: sigmoid with a bias, no groups", renormalized(8, Score::Sigmoid, kTinyEps, 2.827F),
     true},
    {"phi-3.5", "Phi-3.5-MoE: sparsemixer", {.top_k = 2, .score = Score::SparseMixer, .eps = 0.01F}},
    {"deepseek-v4", "DeepSeek-V4: square root of softplus, with a bias", kDeepSeekV4, true},
    {"deepseek-v4-hash", "DeepSeek-V4's first layers: ids by token id", kDeepSeekV4, false, false, true},

    {"flashinfer-default", "FlashInfer Default: softmax", bf16_weights(plain(8, Score::Softmax))},
    {"flashinfer-renormalize", "FlashInfer Renormalize: softmax over the largest logits",
     bf16_weights(kTopSoftmax)},
    {"flashinfer-deepseek-v3", "FlashInfer DeepSeekV3, whose grouped kernel rounds the bias to bf16",
     with_bf16(&Router::bias_dtype, bf16_weights(kDeepSeekV3)), true},
    {"flashinfer-llama4", "FlashInfer Llama4", bf16_weights(kLlama4)},
    {"flashinfer-renormalize-naive", "FlashInfer RenormalizeNaive: softmax, renormalized",
     bf16_weights(renormalized(8, Score::Softmax))},
    {"flashinfer-topk", "FlashInfer TopK: the largest logits themselves",
     bf16_weights(plain(8, Score::None))},
    {"flashinfer-sigmoid-renorm", "FlashInfer SigmoidRenorm",
     bf16_weights(renormalized(8, Score::Sigmoid, kTinyEps))},
    {"flashinfer-minimax2", "FlashInfer MiniMax2: sigmoid with a bias, renormalized",
     bf16_weights(renormalized(8, Score::Sigmoid, kTinyEps)), true},
    {"flashinfer-sigmoid", "FlashInfer Sigmoid", bf16_weights(plain(8, Score::Sigmoid))},
    {"flashinfer-topk-sigmoid", "FlashInfer TopKSigmoid: sigmoid of the largest logits",
     bf16_weights(plain(8, Score::None, Normalization::Sigmoid))},
    {"flashinfer-hash", "FlashInfer hash_topk: ids by token id, unscaled",
     renormalized(6, Score::SqrtSoftplus), false, false, true},

    {"vllm-topk-softmax", "vLLM topk_softmax: scores that are not finite become 0",
     nan_to_zero(plain(8, Score::Softmax))},
    {"vllm-grouped", "vLLM grouped_topk without a bias",
     grouped(renormalized(8, Score::Softmax), 4, GroupScore::Max)},
    {"vllm-biased-grouped", "vLLM grouped_topk with a bias", kBiasedGroups, true},
    {"vllm-biased-grouped-bf16", "vLLM grouped_topk in torch, on bf16 logits",
     bf16_weights(with_bf16(&Router::score_dtype, kBiasedGroups)), true},
    {"sglang-grouped", "SGLang grouped_topk: dropped groups score 0",
     grouped(renormalized(8, Score::Softmax), 4, GroupScore::Max, GroupMask::Zero)},
    {"sglang-biased-grouped", "SGLang biased_grouped_topk and moe_fused_gate, unscaled",
     grouped(renormalized(8, Score::Sigmoid), 4, GroupScore::Top2), true},
    {"aiter-biased-grouped", "AITER's biased_grouped_topk kernel", kBiasedGroups, true},
    {"aiter-biased-grouped-torch", "AITER's test reference: dropped groups score 0",
     grouped(renormalized(8, Score::Sigmoid), 4, GroupScore::Top2, GroupMask::Zero), true},
});

}  // namespace

std::span<const NamedRouter> named_routers() { return kRouters; }

const NamedRouter& find_router(std::string_view name) { return find_by_name(kRouters, name, "router"); }

}  // namespace moecheck
