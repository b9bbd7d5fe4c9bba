// One row of a file of families. docs/checkpoints.md explains its members.
#pragma once

#include "cases/checkpoints/families.h"

namespace moecheck {

// Refuses a row with a member that rows do not have.
void check_row_members(const Json& row);
// `family` with what `row` changes. Refuses a value that the reader could not use.
Family apply_row(Family family, const Json& row);
// The row's member `name`, which must be a list of strings.
std::vector<std::string> names_in(const Json& row, std::string_view name);

// Returns the family with the names that its member `resaved` gives.
Family as_resaved(Family family);

}  // namespace moecheck
