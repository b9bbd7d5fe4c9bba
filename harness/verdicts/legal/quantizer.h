// Which quantizers a profile may name.
#pragma once

#include <optional>
#include <string>

#include "reference/formats/scheme.h"

namespace moecheck {

struct QuantizerUse {
  Quantization target;
  bool has_static_scale = false;
};

// Whether it is given as fields, and differs from every shipped one in more than how it divides.
bool is_own_quantizer(const QuantizerUse& use, const std::string& variant);

// Why no correct kernel quantizes activations so, as the rest of a sentence that names the variant.
std::optional<std::string> quantizer_objection(const QuantizerUse& use, const std::string& variant);

}  // namespace moecheck
