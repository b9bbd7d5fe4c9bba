// Text of the form "BASE/field=value/...", in which a profile gives the details of a field.
#pragma once

#include <string>
#include <string_view>

#include "reference/core/params.h"

namespace moecheck {

// Every item has the form field=value. A value is a whole number, or else text. `kind` names the text in
// errors.
Params read_fields(std::string_view text, std::string_view kind);
// The entries of `fields` that differ from those of `defaults`, each after a slash.
std::string changed_fields(const Params& fields, const Params& defaults);

}  // namespace moecheck
