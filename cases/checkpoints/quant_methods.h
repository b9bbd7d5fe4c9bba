// Each producer's `quantization_config`, turned into one form: rules that give modules their format.
#pragma once

#include <optional>
#include <vector>

#include "cases/checkpoints/linear_format.h"
#include "cases/checkpoints/module_list.h"
#include "cases/files/json.h"

namespace moecheck {

struct QuantRule {
  std::optional<ModuleList> modules;  // none: every linear
  LinearFormat format;
  bool routed_only = false;
  bool ties_with_previous = false;  // neither of the two rules takes precedence
};

// The first rule that holds a linear decides. A linear that none holds is in 16 bits.
using QuantRules = std::vector<QuantRule>;

// What a config.json says outside its `quantization_config`.
struct ExpertDtype {
  std::string stated;        // "expert_dtype"; may be empty
  bool usually_fp4 = false;  // some frameworks assume FP4 for this family when the key is absent
};

// Refuses, by name, a method that is not supported and a key that is not understood.
QuantRules read_quant_rules(const Json& config, const ExpertDtype& expert_dtype);

}  // namespace moecheck
