// The pass rules of other libraries' MoE tests, each with its own inputs. They model these tests:
//   FlashInfer 0.6.18: TRT-LLM's check_accuracy, CUTLASS's test_moe and its kin, and test_trtllm_gen_routing
//   vLLM: test_fused_moe, test_w8a8_block_fp8_fused_moe and test_w8a8_fp8_fused_moe
//   AITER e404860: test_fmoe
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "reference/core/names.h"
#include "reference/core/tensor.h"

namespace moecheck {

enum class Library : uint8_t { FlashInfer, Vllm, Aiter };
inline constexpr EnumNames<Library, 3> kLibraryNames{"library", {"FlashInfer", "vLLM", "AITER"}};

struct UpstreamTest {
  Library library;
  std::vector<std::string_view> schemes;  // words of a case line, as are the inputs
  std::string_view inputs;
  bool (*passes)(const TensorMap& reference, const TensorMap& kernel);
};

const std::vector<UpstreamTest>& upstream_tests();

}  // namespace moecheck
