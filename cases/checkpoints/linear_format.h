#pragma once

#include <cstdint>
#include <string>

namespace moecheck {

// Who packed integer codes. GPTQ stores each zero point less one, except in its second version.
enum class Packer : uint8_t { CompressedTensors, Awq, Gptq, GptqV2, W4afp8 };

// How a configuration says that a linear is quantized.
struct LinearFormat {
  std::string scheme;      // empty: 16 bits
  int64_t group_size = 0;  // 0: as the scheme has it
  Packer packer = Packer::CompressedTensors;
  bool zero_points = false;
  bool static_scales = false;
  // The linear's own activations, in words, where no scheme has them. `scheme` then has the same weights.
  std::string other_activations;
  bool may_be_fp4 = false;  // `expert_dtype` leaves it open, so only the tensors can tell
  // Why the format cannot be read. That matters only if it is an expert's, and not attention's.
  std::string unsupported;

  bool operator==(const LinearFormat&) const = default;
};

}  // namespace moecheck
