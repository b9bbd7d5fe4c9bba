// An identification in words.
#pragma once

#include <string>

#include "harness/identify/identify.h"

namespace moecheck {

// "fp8_block tokens=16 experts=8 top_k=2 hidden=256 intermediate=128"
std::string describe_shape(const CaseLine& line);
std::string describe_partial_fit(const Profile& shown);
// Indented lines, each with a label. `line` is the shape that was asked for.
std::string describe(const Identification& identification, const CaseLine& line);
std::string labelled_line(std::string_view label, std::string_view text);

}  // namespace moecheck
