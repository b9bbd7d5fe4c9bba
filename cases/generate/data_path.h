#pragma once

// The cases of the expert-parallel data path (docs/expert-parallel.md).

#include "cases/generate/case_line.h"

namespace moecheck {

// Refuses its keys where they do not go with the rest of the line.
void check_data_path(const CaseLine& line);
// The rows that a kernel gets, padding included; 0 where they are not grouped by expert.
int64_t grouped_rows(const CaseLine& line);

inline Collective collective_of(const CaseLine& line) {
  return {line.ranks, line.placement, line.spread, line.rank_scales};
}

// Turns the experts of a whole layer into physical ones, with the tables that find them.
void add_replicas(const CaseLine& line, Problem& layer);
// Leaves of one rank's layer what its expert kernel does: no other rank, and no router weight.
void keep_own_routes(Problem& layer);

Problem align_problem(const CaseLine& line);
Problem activation_quantize_problem(const CaseLine& line);
Problem combine_problem(const CaseLine& line);

}  // namespace moecheck
