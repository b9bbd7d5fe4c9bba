// Where a tensor is wrong, by how much, and what its wrong elements have in common.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "reports/stored_names.h"

namespace moecheck {

// Tokens, experts, columns or ranks.
struct IndexSet {
  int64_t count = 0;
  int64_t first = 0;
  int64_t last = 0;
  std::vector<std::pair<int64_t, int64_t>> runs;  // of neighbours; empty if there are too many to list

  bool operator==(const IndexSet&) const = default;
};
IndexSet index_set(const std::set<int64_t>& members);

struct ErrorPlace {
  int64_t wrong = 0;  // elements
  int64_t compared = 0;
  bool partial = false;  // the tensor has rows that were not compared
  bool by_token = true;  // its rows are tokens
  IndexSet rows;
  IndexSet experts;  // empty where the wrong rows do not say which are at fault
  IndexSet columns;

  bool operator==(const ErrorPlace&) const = default;
};

// Each is absent where it was not measured.
struct ErrorSize {
  std::optional<double> relative;     // the norm of the wrong elements' errors, over the expected tensor's
  std::optional<double> times_bound;  // of a bounded verdict
  std::optional<double> gain;         // its magnitude, if one factor explains the error
  bool not_finite = false;            // some wrong value is NaN or infinite, so `relative` is absent
  bool within_bound = false;          // the bits are wrong, but other legal arithmetic could give them

  bool operator==(const ErrorSize&) const = default;
};

// A pattern's numbers are named beside it.
enum class PatternKind : uint8_t {
  NeverWritten,
  SignsOfZeros,
  StageAllZeros,
  OutAllZeros,
  Zeros,
  Nans,
  NotFinite,
  Truncated,
  OneStep,
  UniformGain,
  NegativeGain,
  MisplacedRow,      // the row, and the one whose result it holds
  PeriodicColumns,   // the period
  PeriodicRows,      // the period
  RaggedColumnTile,  // its first column
  LastColumnTile,    // the tile's width
  OneColumnTile,     // the tile's width
  ColumnsFrom,       // the first
  ColumnBand,
  LastRow,
  RowsFrom,   // the first
  OneExpert,  // the expert, its wrong rows, and all its rows
  NoExpert,
  ExpertsFrom,  // the first
  OneSlot,      // the slot
  ExpertLastRow,
  LoneLastRow,       // the rows before it
  TileLastRow,       // the tile's height
  TileFirstRow,      // the tile's height
  RaggedRowTile,     // the tile's height
  LaterRowTiles,     // the tile's height
  OtherRanksResult,  // the token, the one whose result it holds, and that one's rank
  LostRoute,         // the token, the expert, and its rank
  LostRoutesToRank,  // the token and the rank
  LostRemoteRoutes,  // the token
};
constexpr auto stored_names(PatternKind /*any*/) {
  return name_list("never-written", "signs-of-zeros", "stage-all-zeros", "out-all-zeros", "zeros", "nans",
                   "not-finite", "truncated", "one-step", "uniform-gain", "negative-gain", "misplaced-row",
                   "periodic-columns", "periodic-rows", "ragged-column-tile", "last-column-tile",
                   "one-column-tile", "columns-from", "column-band", "last-row", "rows-from", "one-expert",
                   "no-expert", "experts-from", "one-slot", "expert-last-row", "lone-last-row",
                   "tile-last-row", "tile-first-row", "ragged-row-tile", "later-row-tiles",
                   "other-ranks-result", "lost-route", "lost-routes-to-rank", "lost-remote-routes");
}

struct ErrorPattern {
  PatternKind kind = PatternKind::NeverWritten;
  std::vector<int64_t> numbers;
  IndexSet phases;  // the wrong places within a period

  bool operator==(const ErrorPattern&) const = default;
};

// One wrong element.
struct WrongElement {
  struct Value {
    uint32_t code = 0;
    float number = 0;

    bool operator==(const Value& other) const { return code == other.code; }
  };

  std::vector<int64_t> index;
  int bits = 32;  // of a code
  Value expected;
  Value actual;

  bool operator==(const WrongElement&) const = default;
};

// Where a tensor is wrong, shrunk to a small grid.
struct ErrorMap {
  int64_t tensor_rows = 0;
  int64_t tensor_cols = 0;
  std::vector<std::string> cells;  // a string for each grid row: '0' for no wrong element, up to '9' for all

  bool operator==(const ErrorMap&) const = default;
};

}  // namespace moecheck
