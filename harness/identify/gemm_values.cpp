#include "harness/identify/gemm_values.h"

#include <algorithm>
#include <set>

#include "harness/verdicts/legal/profiles.h"
#include "reference/core/error.h"
#include "reference/gemm/plan.h"
#include "reference/layer/gemm_fields.h"

namespace moecheck {
namespace {

using Gemms = std::vector<GemmArithmetic>;

std::vector<Scaling> scaling_values(const Scheme& scheme) {
  using enum Scaling;
  if (!scheme.weights.scaled()) return {None, Exact};
  if (!scheme.weights.blocked()) return {Tensor, Row, Exact};
  std::vector<Scaling> scalings;
  for (size_t i = 0; i < kScalingNames.names.size(); ++i) {
    const auto scaling = static_cast<Scaling>(i);
    if (scaling != Exact && scaling != Tensor && scaling != Row) scalings.push_back(scaling);
  }
  scalings.push_back(Exact);
  return scalings;
}

// The device's own units for these operands, then software, then the rest.
std::vector<const MatrixUnit*> plausible_units(const Scheme& operands, const std::string& arch) {
  std::vector<const MatrixUnit*> units = units_for(operands);
  std::ranges::stable_sort(units, {}, [&](const MatrixUnit* unit) {
    if (!is_on_device(*unit, arch)) return 3;
    if (unit->software()) return 1;
    return unit->takes(*operands.activations.element) ? 0 : 2;
  });
  return units;
}

// Where a GEMM of this depth is cut. Nothing if the arithmetic cannot take its operands.
std::optional<std::vector<int64_t>> cuts_of(const GemmArithmetic& gemm, const Scheme& operands,
                                            int64_t depth) {
  const auto outline = [depth](const Quantization& side) {
    return Matrix{.format = side.element,
                  .cols = depth,
                  .scale_format = side.blocked() ? side.scale : nullptr,
                  .block_cols = side.block_cols};
  };
  if (!accepts(gemm, operands)) return std::nullopt;
  try {
    const GemmPlan plan =
        make_plan(outline(operands.activations), outline(operands.weights), gemm, *operands.dtype);
    std::vector<int64_t> cuts{gemm.narrow_splits ? 1 : 0, gemm.last_part_first ? 1 : 0};
    for (const Piece& piece : plan.pieces)
      cuts.insert(cuts.end(), {piece.ends_part ? -piece.end : piece.end, piece.ends_chain ? 1 : 0});
    return cuts;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// Each holds only the fields of a split. The first is none.
Gemms usual_splits(bool narrow_too) {
  Gemms splits;
  for (const int64_t count : {1, 2, 3, 4, 8}) splits.push_back({.splits = count});
  for (const int64_t count : {2, 4, 8}) {
    if (narrow_too) splits.push_back({.splits = count, .narrow_splits = true});
  }
  return splits;
}

// Among the warps of a block, or among blocks that take tiles in turn.
Gemms interleaved_splits() {
  Gemms splits;
  for (const int64_t run : {64, 128, 32, 16, 256}) {
    for (const int64_t count : {2, 3, 4}) splits.push_back({.splits = count, .interleave = run});
  }
  return splits;
}

Gemms any_even_splits(int64_t depth) {
  constexpr int64_t kShortestPart = 8;
  Gemms splits;
  for (int64_t count = 3; count <= depth / kShortestPart; ++count) {
    if (ceil_div(depth, count) == ceil_div(depth, count - 1)) continue;
    splits.insert(splits.end(), {{.splits = count}, {.splits = count, .narrow_splits = true}});
  }
  return splits;
}

// Parts of whole tiles, and a shorter last one.
Gemms uneven_splits(int64_t depth, bool narrow_too) {
  constexpr int64_t kTile = 32;
  constexpr int64_t kMostParts = 8;
  Gemms splits;
  for (int64_t part = round_up(ceil_div(depth, kMostParts), kTile); part < depth; part += kTile) {
    GemmArithmetic split{.splits = ceil_div(depth, part)};
    for (int64_t cut = part; cut < depth; cut += part) split.cuts.push_back(cut);
    splits.push_back(split);
    split.narrow_splits = true;
    if (narrow_too) splits.push_back(split);
  }
  return splits;
}

// Units that align their terms, by block length, fraction bits and roundings.
std::vector<const MatrixUnit*> unnamed_units(const SearchSpace& space, const Scheme& operands) {
  constexpr int kFewestBits = 8;
  constexpr int kMostBits = 30;
  using enum UnitRounding;
  constexpr auto kRoundings = std::to_array<std::pair<UnitRounding, UnitRounding>>({{Truncate, Truncate},
                                                                                    {Truncate, Even},
                                                                                    {Even, Even},
                                                                                    {Down, Down},
                                                                                    {Down, Even},
                                                                                    {Even, Truncate},
                                                                                    {Down, Truncate}});
  std::vector<const MatrixUnit*> units;
  MatrixUnit unit = find_unit("truncated/L=1/F=23");
  for (const auto& [term_rounding, result_rounding] : kRoundings) {
    unit.term_rounding = term_rounding;
    unit.result_rounding = result_rounding;
    for (const int step : {32, 16, 8, 4, 64, 2, 1, 128}) {
      unit.step = step;
      for (unit.aligned_bits = kFewestBits; unit.aligned_bits <= kMostBits; ++unit.aligned_bits) {
        for (const int result_bits :
             std::set{std::min(unit.aligned_bits, kF32.mantissa_bits), kF32.mantissa_bits}) {
          unit.result_bits = result_bits;
          if (!space.declared || !must_be_declared(unit, operands, space.arch))
            units.push_back(&find_unit(unit_text(unit)));
        }
      }
    }
  }
  return units;
}

bool only_moves_scales(Scaling one, Scaling other) {
  const auto by_piece = [](Scaling scaling) { return GemmPlan{.scaling = scaling}.scales_pieces(); };
  return by_piece(one) == by_piece(other) && (one == Scaling::Dequantize) == (other == Scaling::Dequantize);
}

class GemmList {
 public:
  GemmList(const SearchSpace& space, const GemmSite& site) : space_(space), site_(site) {}

  // Adds the GEMM with each interval and each of these splits.
  void add(GemmArithmetic gemm, std::span<const int64_t> intervals, const Gemms& splits) {
    if (space_.declared && gemm.scaling == Scaling::BlockRescaled) return;
    std::set<std::vector<int64_t>>& seen = seen_[{gemm.unit, gemm.scaling, gemm.rounds_scales}];
    for (const int64_t interval : intervals) {
      gemm.interval = interval;
      if (!cuts_of(gemm, site_.operands, site_.depth)) continue;
      for (const GemmArithmetic& split : splits) {
        const GemmArithmetic value = with_splits_of(gemm, split);
        const auto cuts = cuts_of(value, site_.operands, site_.depth);
        if (cuts && seen.insert(*cuts).second) gemms.push_back(value);
      }
    }
  }

  Gemms gemms;

 private:
  const SearchSpace& space_;
  const GemmSite& site_;
  std::map<std::tuple<std::string, Scaling, bool>, std::set<std::vector<int64_t>>> seen_;
};

}  // namespace

std::vector<GemmArithmetic> gemm_arithmetics(const SearchSpace& space, const GemmSite& site,
                                             Breadth breadth) {
  constexpr auto kIntervals = std::to_array<int64_t>({0, 128, 64, 32, 256, 512});
  const std::span<const int64_t> few_intervals = std::span(kIntervals).first(2);
  const bool any_profile = !space.declared;
  const std::vector<Scaling> scalings = scaling_values(site.operands);
  const GemmArithmetic whole = with_splits_of(site.current, {});
  GemmList list(space, site);
  if (breadth == Breadth::AnyUnit) {
    const bool scaled_pieces = site.operands.weights.blocked() && site.operands.activations.blocked();
    const Scaling scaling = scaled_pieces                     ? Scaling::Block
                            : site.operands.weights.blocked() ? Scaling::Dequantize
                                                              : scalings.front();
    for (const MatrixUnit* unit : unnamed_units(space, site.operands))
      list.add({std::string(unit->name), 0, scaling}, few_intervals, {{}});
    return std::move(list.gemms);
  }
  if (breadth == Breadth::Near) {
    for (const Scaling scaling : scalings) {
      GemmArithmetic gemm = whole;
      gemm.scaling = scaling;
      if (only_moves_scales(whole.scaling, scaling))
        list.add(gemm, std::array{whole.interval}, {site.current});
    }
    return std::move(list.gemms);
  }
  std::vector<const MatrixUnit*> units = plausible_units(site.operands, space.arch);
  std::erase_if(units,
                [&](const MatrixUnit* unit) { return !any_profile && !is_on_device(*unit, space.arch); });
  const MatrixUnit* current = &find_unit(site.current.unit);
  if (std::ranges::count(units, current) == 0) units.push_back(current);
  Gemms splits = breadth <= Breadth::Common || !any_profile ? Gemms{{}} : usual_splits(true);
  if (breadth == Breadth::AnySplit && any_profile)
    std::ranges::copy(any_even_splits(site.depth), std::back_inserter(splits));
  for (const MatrixUnit* unit : units) {
    const bool is_slow = !any_profile && unit->algorithm == UnitAlgorithm::Exact;
    for (const Scaling scaling : scalings) {
      list.add(
          {.unit = std::string(unit->name), .scaling = scaling, .rounds_scales = site.current.rounds_scales},
          is_slow ? few_intervals.first(1) : kIntervals, splits);
    }
  }
  if (site.operands.weights.scale == &kF32) {
    GemmArithmetic other = site.current;
    other.rounds_scales = !other.rounds_scales;
    list.gemms.push_back(other);
  }
  // A CPU's libraries split their sums in too many ways for a quick search.
  const bool on_cpu =
      std::ranges::all_of(units, [](const MatrixUnit* unit) { return unit->software() || unit->integer(); });
  if (breadth <= Breadth::Common || (on_cpu && !any_profile)) return std::move(list.gemms);
  // The rarer splits are tried only on the unit at hand, and on the device's own.
  splits = usual_splits(any_profile);
  std::ranges::copy(interleaved_splits(), std::back_inserter(splits));
  if (breadth == Breadth::AnySplit)
    std::ranges::copy(uneven_splits(site.depth, any_profile), std::back_inserter(splits));
  list.add(whole, std::array{whole.interval}, splits);
  for (const Scaling scaling : scalings) {
    list.add(
        {.unit = std::string(units.front()->name), .scaling = scaling, .rounds_scales = whole.rounds_scales},
        few_intervals.first(1), splits);
  }
  return std::move(list.gemms);
}

}  // namespace moecheck
