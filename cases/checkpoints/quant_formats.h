// How each producer describes the format of one linear. A format that is not supported is not refused here,
// but comes back with its cause.
#pragma once

#include "cases/checkpoints/linear_format.h"
#include "cases/files/json.h"

namespace moecheck {

LinearFormat fp8_format(const Json& config);
LinearFormat mxfp8_format(const Json& config);
LinearFormat awq_format(const Json& config);
// The format of a w4afp8 checkpoint's routed experts.
LinearFormat w4afp8_format(const Json& config);
// `overrides` is an entry of `dynamic`, or null.
LinearFormat gptq_format(const Json& config, const Json& overrides);
// `layer` has the `quant_algo`, and `group` is an entry of `config_groups`, or null.
LinearFormat modelopt_format(const Json& layer, const Json& group);
LinearFormat compressed_tensors_format(const Json& group);
LinearFormat quark_format(const Json& layer);

[[noreturn]] void refuse_unsupported(std::string_view kind, std::string_view name,
                                     std::string_view supported);
// Refuses a key of `object` that is set and not in `known`, a list with commas. Null, false and empty values
// count as not set, since producers write out every option that they have.
void check_quant_keys(const Json& object, std::string_view known);

}  // namespace moecheck
