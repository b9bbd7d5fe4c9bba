// The pass rules of other libraries' MoE tests, each with its own inputs. docs/selftest.md gives the sources.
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
